"""Keeps arbitrary bytes from `to_empty` out of the buffers that no checkpoint holds.

A sharded module's `to_empty` marks such buffers, and a load then initialises them as it does those
on the meta device. Nothing sees another module's `to_empty`. But it leaves parameters that have
never been written to, and then a buffer must equal what was saved, or what its initialiser makes.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

import torch

from anyshard.checkpoint.buffers import describe_bits, described_part
from anyshard.checkpoint.loading.module_hooks import ModuleLoader
from anyshard.errors import InvalidValueError, list_problems
from anyshard.runtime import tensor_private
from anyshard.tensor.local import as_local
from anyshard.tensor.materialize import emptied_buffers, initial_values, unsaved_buffers


def check_unsaved_buffers(loader: ModuleLoader, saved_bits: Mapping[str, str]) -> None:
    """Raises if a module seems to come from `to_empty`, and has a buffer that is wrong.

    Args:
        saved_bits: by key, `describe_bits` of such buffers in the modules that were saved.
    """
    marked = emptied_buffers(loader.module)
    buffers = {
        name: buffer
        for name, buffer in unsaved_buffers(loader.module).items()
        if not buffer.is_meta and name not in marked
    }
    if not buffers or not _is_never_written(loader.module):
        return
    doubtful, differing = {}, set()
    for name, buffer in buffers.items():
        own = describe_bits(described_part(buffer))
        saved = saved_bits.get(loader.prefix + loader.state.bare_prefix(name), "")
        if own != saved:
            doubtful[name] = buffer
            if own.partition(" ")[0] == saved.partition(" ")[0]:
                differing.add(name)
    initial: dict[str, torch.Tensor] = {}
    with suppress(Exception):  # the program has not asked for initialisers, which need not work
        initial = initial_values(loader.module, doubtful)
    wrong = [
        repr(loader.prefix + name)
        for name, buffer in doubtful.items()
        if (not _is_close(buffer, initial[name]) if name in initial else name in differing)
    ]
    if wrong:
        headline = (
            "these buffers are not persistent, so no checkpoint has them, and they seem to hold "
            "what to_empty left. Call anyshard.materialize(model) in place of to_empty, or load "
            "on the meta device. If the values are your own, pass strict=False:"
        )
        raise InvalidValueError(list_problems(headline, wrong))


def _is_never_written(module: torch.nn.Module) -> bool:
    parameters = list(module.parameters())
    for parameter in parameters:
        parts = as_local(parameter, "a parameter").shards.parts
        if parameter.is_meta or any(map(tensor_private.version, (parameter, *parts))):
            return False
    return bool(parameters)


def _is_close(buffer: torch.Tensor, initial: torch.Tensor) -> bool:
    """Allows for values that were computed on another device, or were once in 16 bits."""
    if not buffer.is_floating_point():
        return torch.equal(buffer, initial)
    return torch.allclose(buffer.float(), initial.float(), rtol=1e-2, atol=1e-7)
