"""`Weights`: an engine's model as the target and the loader of pulls."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import torch

from anyshard.errors import MismatchError, UnsupportedError
from anyshard.integrations.engines.layers import Layer
from anyshard.integrations.engines.served import ServedModel
from anyshard.sync.loader_tracing.copy_plan import CopyPlan
from anyshard.sync.loader_tracing.regions import Region, counts_within
from anyshard.sync.loader_tracing.trace import noting_writes

_CACHE_SCALES = (".k_scale", ".v_scale", ".q_scale", ".kv_scale", ".prob_scale")


class Weights:
    """An engine's model as a loader.

    Call it to fill `targets`, then `repack` for the model to use them.
    """

    def __init__(self, served: ServedModel, is_partial: bool) -> None:
        self._served, self._is_partial = served, is_partial
        self._model, self._fit, self._engine = served.model, served.fit, served.fit.engine
        self.is_outdated = False  # so the next pull must trace, in the engine's own thread
        self.spoiled: dict[str, int] = {}  # what failed updates wrote: elements of each parameter
        self._counts: dict[str, int] | None = None  # what an update writes
        self._layers = served.layers()
        self.targets = [served.model, {name: layer.raw for name, layer in self._layers.items()}]
        self.is_learned = False
        self._short: list[str] = []  # the parameters that an update doesn't fill
        self._loaded: list[Layer] | None = None  # None until a loader's writes have been seen
        self._thread = threading.current_thread()

    @contextmanager
    def _unpacked(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in self._layers.values():
                stack.enter_context(layer.unpacked())
            yield

    def __call__(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        if threading.current_thread() is not self._thread:  # the model may be running
            self.is_outdated = True
            raise MismatchError("the publication has changed")
        if not self.is_learned or self._loaded is not None:
            with self._unpacked():
                self._model.load_weights(_checked(weights))
        else:
            self.load_watched(lambda: self._model.load_weights(_checked(weights)))

    def load_watched(self, load: Callable[[], object]) -> list[str]:
        """Runs a load of real weights, and raises unless it has filled what it must.

        Returns the parameters that it has left out.
        """
        with self._unpacked(), noting_writes() as written:
            load()
        self._loaded = self._judge(written)
        return self._short

    def begin_trace(self) -> None:
        self.is_learned, self.is_outdated, self._loaded, self._counts = False, False, None, None

    def validate(self, copy_plan: CopyPlan, shares: Mapping[str, float], unread: list[str]) -> None:
        self._fit.check_unread(unread, [])
        if (error := copy_plan.error) is not None:
            raise MismatchError(
                f"{self._engine} cannot load this publication: {error.__notes__[-1]}, it raised "
                f"{error!r:.600}. See that the models are alike; rules can drop or rename tensors"
            )
        self._fit.check_shares(shares)
        self._loaded = None if copy_plan.written is None else self._judge(copy_plan.written, unread)
        self.is_learned = True

    def _judge(self, written: list[Region], unread: Sequence[str] = ()) -> list[Layer]:
        """The layers that were loaded. One that is repacked must get all its tensors, or none."""
        with self._unpacked():
            found = dict(self._model.named_parameters(remove_duplicate=False))
        counts = dict(zip(found, counts_within(found.values(), written), strict=True))
        short = {
            name
            for name, tensor in found.items()
            if counts[name] < _size(tensor) and self._is_loaded(name)
        }
        self._short = sorted(short)
        if short and not self._is_partial:
            raise MismatchError(
                f"the publication doesn't fill {len(short)} of {self._engine}'s parameters, such "
                f'as {min(short)!r}. To leave those as they are, put "partial": true in init_info'
            )
        self._fit.check_unread(unread, list(short))
        if left := [name for name, count in self.spoiled.items() if counts.get(name, 0) < count]:
            raise MismatchError(
                f"a failed update has written to {left[0]!r}, which this publication leaves out"
            )
        self._counts, loaded = {name: min(counts[name], _size(t)) for name, t in found.items()}, []
        for prefix, layer in self._layers.items():
            names = {f"{prefix}.{name}" for name in layer.raw} & counts.keys()
            if names and not any(counts[name] for name in names):
                continue
            if names & short:
                raise MismatchError(
                    f"{self._engine} repacks {prefix!r} as one, but the publication doesn't fill "
                    f"all of {min(names & short)!r}; publish all of that layer, or none"
                )
            loaded.append(layer)
        return loaded

    def _is_loaded(self, parameter: str) -> bool:
        return parameter.rpartition(".")[0] not in self._served.unloaded

    def mark_dirty(self, is_all: bool = False) -> None:
        """Notes that an update has failed halfway, so that the next must make up for it."""
        counts = self._counts
        if counts is None or is_all:
            with self._unpacked():
                found = self._model.named_parameters(remove_duplicate=False)
                counts = {k: _size(t) for k, t in found if self._is_loaded(k)}
        self.spoiled |= {k: max(count, self.spoiled.get(k, 0)) for k, count in counts.items()}

    @torch.no_grad()
    def repack(self) -> None:
        assert self._loaded is not None
        for layer in self._loaded:
            layer.repack(self._served.device)
        self._served.derive()
        self.spoiled = {}


def _size(tensor: torch.Tensor) -> int:
    """Its elements, less any padding that the engine has declared."""
    return getattr(tensor, "weight_loader_numel", tensor.numel())


def _checked(weights: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in weights:
        if name.endswith(_CACHE_SCALES):  # the loader would skip it
            raise UnsupportedError(f"{name!r} is a scale of the kv cache, which it has put away")
        yield name, tensor
