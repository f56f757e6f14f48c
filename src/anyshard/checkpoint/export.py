"""`export`: a folder that Hugging Face's `from_pretrained` opens.

Each file has one writer, and the ranks take files in turn. A writer receives its file's tensors
window by window, so it never holds more of them than the cap allows.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from anyshard.checkpoint.read import check_cast, common_dtype, window
from anyshard.checkpoint.save import StateToSave, shared_draft
from anyshard.comm.call import Call
from anyshard.comm.world import as_group
from anyshard.errors import InvalidTypeError, MismatchError, list_problems
from anyshard.formats import huggingface, safetensors
from anyshard.formats.detect import Location, as_path
from anyshard.formats.folder import partial_file
from anyshard.formats.safetensors import Item
from anyshard.formats.stored import DTYPES
from anyshard.geometry.box import Box, Shape
from anyshard.geometry.sharding import Sharding
from anyshard.move.dtypes import dtype_name, make_move, named_dtype
from anyshard.move.program import Program
from anyshard.planner.batches import batches
from anyshard.planner.schedule import ALIGNMENT, DEFAULT_BUFFER_BYTES, check_cap
from anyshard.rules import Rule, Rules, View, as_rules, resolve
from anyshard.runtime import devices, memory, patches
from anyshard.state import staging
from anyshard.state.describe import GlobalTensor, LocalState
from anyshard.state.walk import is_wrapper
from anyshard.tensor.local import as_local

_WINDOW_BYTES = 32 << 20


@patches.collector_paused()
def export(
    model: Any,
    path: Location,
    *,
    dtype: torch.dtype | None = None,
    max_shard_size: int | str = "5GB",
    rules: Rules = None,
    config: Any = None,
    group: Any = None,
    max_buffer_bytes: int = DEFAULT_BUFFER_BYTES,
) -> None:
    """Writes a module or a dict of tensors as a Hugging Face folder, however it is sharded.

    Floating-point tensors are cast to `dtype`, and `rules` map the model's names and shapes to
    the folder's. `config` is a transformers configuration or a dict for config.json; by default
    it is the model's own.

    Collective over `group`: the whole job by default, a mesh, a process group, or `LOCAL`.
    """
    group = as_group(group)
    with group.refusing("export"):
        place, cap, applied = as_path(path), check_cap(max_buffer_bytes), as_rules(rules)
        limit, cast = huggingface.parse_size(max_shard_size), checked_dtype(dtype)
        own, inner = StateToSave(model, group), model
        while is_wrapper(inner):
            inner = next(inner.children())
        extras = _configuration(inner, config)

    @torch.no_grad()
    def body(call: Call) -> None:
        terms = {
            "path": place,
            "dtype": cast,
            "max_shard_size": limit,
            "rules": applied,
            "cap": cap,
        }
        entries = own.agree(call, {name: ascii(term) for name, term in terms.items()}).tensors
        answers = call.gather(_declared_ties(inner, entries), list[str])
        declared = {key for keys, _ in answers for key in keys}
        forms = {k: (e.shape, dtype_name(e.dtype)) for k, e in entries.items() if k not in declared}
        views, items = shaped(forms, applied, cast)
        files = huggingface.shards(items, limit)
        with shared_draft(call, place) as (folder, token, finish):
            paths = {partial_file(folder, token, name): held for name, held in files.items()}
            _Stream(call, own.local, entries, views, cap).write(paths)
            finish(lambda draft: huggingface.commit(draft, files, with_dtype(extras, items)))

    group.run("export", body)


def checked_dtype(dtype: Any) -> str | None:
    if dtype is None:
        return None
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise InvalidTypeError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")
    return dtype_name(dtype)


def shaped(
    forms: Mapping[str, tuple[Shape, str]],
    rules: Sequence[Rule],
    cast: str | None,
    uncast: Container[str] = (),
) -> tuple[dict[str, View], list[Item]]:
    """What tensors of these shapes and dtypes become under the rules and the cast."""
    found = resolve(rules, {key: shape for key, (shape, _) in forms.items()})
    if found.problems:
        raise MismatchError(list_problems("the rules do not fit:", found.problems))
    items = []
    for key, view in found.views.items():
        before = {forms[source][1] for source in view.sources}
        wanted = None if key in uncast else cast
        after = common_dtype(key, {wanted if wanted and _is_castable(d) else d for d in before})
        items.append(Item(key, after, view.shape))
        for name in before:
            check_cast(key, named_dtype(name), named_dtype(after))
    return found.views, items


def _is_castable(name: str) -> bool:
    return named_dtype(name).is_floating_point


def _declared_ties(model: Any, entries: Mapping[str, GlobalTensor]) -> list[str]:
    """The keys that `from_pretrained` will tie by itself. Any other tie needs a second copy."""
    tied = getattr(model, "all_tied_weights_keys", None)
    if not isinstance(tied, Mapping):
        return []
    return [
        key
        for key, source in tied.items()
        if key in entries and source in entries and source not in tied
        if entries[key].owner == entries[source].owner
    ]


def _configuration(model: Any, config: Any) -> dict[str, bytes]:
    """The configuration files to write beside the weights, by name."""
    files, is_own = {}, config is None
    if is_own and hasattr(getattr(model, "config", None), "to_json_string"):
        config = model.config
    if isinstance(config, Mapping):
        files["config.json"] = huggingface.pretty(dict(config))
    elif hasattr(config, "to_json_string"):
        settings = json.loads(config.to_json_string())
        if is_own:  # fully_shard puts a class of its own in front of the model's
            kinds = (kind.__name__ for kind in type(model).__mro__)
            settings["architectures"] = [next(k for k in kinds if not k.startswith("FSDP"))]
        files["config.json"] = huggingface.pretty(settings)
    elif config is not None:
        raise InvalidTypeError(f"config is a transformers configuration or a dict, not {config!r}")
    if is_own and hasattr(
        generation := getattr(model, "generation_config", None), "to_json_string"
    ):
        files["generation_config.json"] = generation.to_json_string().encode()  # type: ignore[union-attr]
    return files


def with_dtype(extras: Mapping[str, bytes], items: Sequence[Item]) -> dict[str, bytes]:
    """`extras` with the weights' main dtype in config.json, since `from_pretrained` casts to it."""
    files, weights = dict(extras), dict[str, int]()
    for item in items:
        if _is_castable(item.dtype) and DTYPES[item.dtype][0] > 1:
            weights[item.dtype] = weights.get(item.dtype, 0) + item.nbytes
    if weights and "config.json" in files:
        settings = json.loads(files["config.json"])
        for field in settings.keys() & {"dtype", "torch_dtype"} or {"dtype"}:
            settings[field] = max(weights, key=weights.__getitem__)
        files["config.json"] = huggingface.pretty(settings)
    return files


class _Part(NamedTuple):
    item: Item
    box: Box


class _Stream:
    """Brings each file's bytes to its writer."""

    def __init__(
        self,
        call: Call,
        local: LocalState,
        entries: Mapping[str, GlobalTensor],
        views: Mapping[str, View],
        cap: int,
    ) -> None:
        self._call, self._cap = call, cap
        self._shards, self._entries, self._views = local.shards, entries, views
        self._size = min(cap // 2 - cap // 2 % ALIGNMENT, _WINDOW_BYTES)
        self._buffer = memory.empty((self._size,), torch.uint8, devices.CPU)

    def write(self, files: Mapping[str, list[Item]]) -> None:
        paths, count = list(files), len(self._call.ranks)
        for first in range(0, len(paths), count):
            turn = dict(zip(self._call.ranks, paths[first : first + count], strict=False))
            self._write_turn({rank: (path, files[path]) for rank, path in turn.items()})

    def _write_turn(self, files: Mapping[int, tuple[str, list[Item]]]) -> None:
        call, writers = self._call, list[safetensors.Writer]()
        with ExitStack() as stack:

            def start() -> None:
                if call.rank in files:
                    writers.append(stack.enter_context(safetensors.Writer(*files[call.rank])))

            call.step(start)
            queues = [self._batches(items) for _, items in files.values()]
            for turn in itertools.zip_longest(*queues, fillvalue=[]):
                filled = self._receive(dict(zip(files, turn, strict=True)))
                call.step(lambda: _append(writers, filled))  # noqa: B023
            call.step(stack.close)

    def _batches(self, items: list[Item]) -> Iterator[list[_Part]]:
        parts = (
            _Part(item, box)
            for item in items  # widest first, and so aligned
            if item.nbytes
            for box in Box.whole(item.shape).cut(self._size // DTYPES[item.dtype][0])
        )
        return batches(parts, lambda part: part.box.numel * DTYPES[part.item.dtype][0], self._size)

    def _receive(self, by_writer: Mapping[int, list[_Part]]) -> torch.Tensor:
        """Moves a batch to each writer. Returns the bytes that came to this rank."""
        moves, sources, targets, used = [], [], [], 0
        for writer, batch in by_writer.items():
            there = Sharding.replicated([writer])
            for item, box in batch:
                dtype, landing = named_dtype(item.dtype), None
                if writer == self._call.rank:
                    out = staging.typed(self._buffer, used, box.sizes, dtype)
                    landing, used = as_local(out, item.name).shards, used + out.nbytes
                for key, box_map in window(self._views[item.name], box).box_maps:
                    entry = self._entries[key]
                    move = make_move(entry.shape, entry.sharding, there, entry.dtype, dtype)
                    moves.append(move._replace(into=(box.sizes, box_map)))
                    sources.append(self._shards.get(key))
                    targets.append(landing)
        Program(moves).run(self._call, sources, targets, self._cap // 2)
        return self._buffer[:used]


def _append(writers: list[safetensors.Writer], filled: torch.Tensor) -> None:
    for writer in writers:
        writer.write(memory.bytes_of(filled))
