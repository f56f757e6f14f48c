"""Watches a load of whole tensors, since engines notice no unread or too large ones."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch

from anyshard.errors import MismatchError
from anyshard.integrations.engines.fit import Fit
from anyshard.integrations.engines.served import ServedModel
from anyshard.sync import adapter_keys
from anyshard.sync.loader_tracing.real_run import Part, RealRun

Shapes = dict[str, tuple[int, ...]]


class Reloaded(NamedTuple):
    """What one worker has made of a publication."""

    shapes: Shapes  # of the tensors that were watched
    parts: dict[str, list[Part]]  # that it has read of each
    unfilled: list[str]  # the layers that got nothing


def reload(
    served: ServedModel,
    weights: Iterable[tuple[str, torch.Tensor]],
    is_partial: bool,
    fitting: Shapes,
) -> Reloaded:
    """Loads `weights`, or raises if they don't fill this worker's layers.

    Watching the loader takes time, so that starts at the first tensor that `fitting` lacks.
    """
    run, shapes = RealRun(), Shapes()

    def followed(stack: ExitStack) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in weights:
            if fitting.get(name) != tensor.shape:
                if name.startswith("base_model.model.") or adapter_keys.among([name]):
                    engine = served.fit.engine
                    raise MismatchError(f"{engine} cannot load {name!r}. {adapter_keys.REMEDY}")
                if not shapes:
                    stack.enter_context(run.watching())
                shapes[name] = tuple(tensor.shape)
                run.follow(name, tensor)
            yield name, tensor

    def load() -> None:
        with ExitStack() as stack:
            served.model.load_weights(followed(stack))

    unfilled = served.reload(load, is_partial)
    return Reloaded(shapes, {key: sorted(own) for key, own in run.parts.items()}, unfilled)


def check_workers(workers: Sequence[Reloaded], fit: Fit) -> Shapes:
    """Raises if an engine's workers, taken together, have cut a tensor or passed one over.

    Returns the tensors that need no more watching.
    """
    shapes = {key: shape for worker in workers for key, shape in worker.shapes.items()}
    shares = {}
    for key, whole in shapes.items():
        parts = {part for worker in workers for part in worker.parts.get(key, ())}
        shares[key] = sum(math.prod(shape) for _, shape, _ in parts) / max(math.prod(whole), 1)
    fit.check_shares({key: share for key, share in shares.items() if share})
    unread = [
        k for k, share in shares.items() if not share and not (fit.is_tied and "lm_head" in k)
    ]
    fit.check_unread(unread, [name for worker in workers for name in worker.unfilled])
    return {key: shapes[key] for key in shapes.keys() - unread}
