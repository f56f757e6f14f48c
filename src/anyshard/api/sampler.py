"""`ElasticSampler`: the same global batches, whatever the number of ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar, overload

import numpy as np
import torch

from anyshard.comm.world import as_group
from anyshard.errors import InvalidValueError, MismatchError
from anyshard.geometry.box import as_int

T = TypeVar("T")

_USE = "Make it with DataLoader(dataset, batch_sampler=sampler)"


class _Share(NamedTuple):
    """A rank's part of a global batch, as positions in the epoch's order."""

    start: int
    stop: int
    weight: float


class ElasticSampler:
    """Shuffles `size` samples into global batches, and gives each rank its share of each.

    It is a `DataLoader`'s `batch_sampler`. Loop over `sampler.batches(loader)`, which counts the
    batches that the program has taken, as opposed to those that the loader has fetched ahead. Its
    state is the same on all ranks, and resumes at any number of them.

    Args:
        size: the length of the dataset.
        batch_size: the samples in one step, over all ranks.
        drop_last: whether to leave out an epoch's last batch if it is short.
        group: the ranks that divide a batch: the whole job by default, or the data-parallel mesh.
    """

    def __init__(
        self,
        size: int,
        batch_size: int,
        seed: int = 0,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        group: Any = None,
    ) -> None:
        self.size, self.batch_size = as_int(size, "size"), as_int(batch_size, "batch_size")
        self.seed, self.shuffle, self.drop_last = as_int(seed, "seed"), shuffle, drop_last
        if min(self.size, self.batch_size) < 1 or (drop_last and self.size < self.batch_size):
            raise InvalidValueError(f"{size} samples make no batch of {batch_size}")
        if not 0 <= self.seed < 2**64:
            raise InvalidValueError(f"seed must be from 0 to 2**64 - 1: got {seed}")
        self._group = group
        self.step = 0  # the batches that the program has taken, over all epochs
        self._is_counting = False  # whether `batches` is waiting for its loader
        self._is_uncounted = False  # whether batches have been drawn past it
        self._has_been_read = False  # by the loader that `batches` was given
        self._loops = 0  # goes up whenever the position jumps, which ends the loops before that

    def __len__(self) -> int:
        """The batches in a whole epoch."""
        if self.drop_last:
            return self.size // self.batch_size
        return -(-self.size // self.batch_size)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0."""
        return self.step // len(self)

    def __iter__(self) -> Iterator[list[int]]:
        """This rank's indices for each batch in the rest of the epoch, for a `DataLoader`."""
        self._has_been_read = True
        self._is_uncounted |= not self._is_counting
        order, start = self._order(), self.step % len(self)
        shares = map(self._sharer(), range(start, len(self)))
        return (order[share.start : share.stop].tolist() for share in shares)

    @overload
    def batches(self) -> Iterator[tuple[list[int], float]]: ...

    @overload
    def batches(self, loader: Iterable[T]) -> Iterator[tuple[T, float]]: ...

    def batches(self, loader: Iterable[Any] | None = None) -> Iterator[tuple[Any, float]]:
        """Each of the loader's batches in the rest of the epoch, with its weight.

        Multiply this rank's mean loss by the weight. The average over ranks is then the mean over
        the global batch. With no loader, a batch is a list of indices.

        A load within the loop, as in a rollback, makes it go on from the loaded step.
        """
        if not getattr(loader, "in_order", True):
            raise InvalidValueError("ElasticSampler needs a DataLoader with in_order=True")
        share_of = self._sharer()
        while True:
            self._loops += 1
            loop, batches = self._loops, self._start(self if loader is None else loader)
            end_of_epoch = (self.epoch + 1) * len(self)
            for number in range(self.step % len(self), len(self)):
                batch = self._next(batches)
                self.step += 1
                yield batch, share_of(number).weight
                if self._loops != loop:
                    break
            if self.step == end_of_epoch:  # even by a load: the program decides on another epoch
                return

    def _start(self, loader: Iterable[T]) -> Iterator[T]:
        self._is_counting, self._is_uncounted, self._has_been_read = True, False, False
        # A loader draws its workers' seed here. From the program's generator, that would shift all
        # later random numbers whenever a run resumed in mid-epoch.
        entropy = [self.seed, self.step, as_group(self._group).index]
        try:
            with torch.random.fork_rng(devices=[]):
                seed = np.random.SeedSequence(entropy).generate_state(1)[0]
                torch.default_generator.manual_seed(int(seed))
                return iter(loader)
        finally:
            self._is_counting = False

    def _next(self, batches: Iterator[T]) -> T:
        self._is_counting = True  # a wrapper may begin to read the sampler only now
        try:
            batch = next(batches)
        except StopIteration:
            raise InvalidValueError(f"the loader ended before the epoch. {_USE}") from None
        finally:
            self._is_counting = False
        if not self._has_been_read:
            raise InvalidValueError(f"the loader does not read this sampler. {_USE}")
        return batch

    def _order(self) -> Any:
        if not self.shuffle:
            return np.arange(self.size)
        # Unlike numpy's newer generators, this one gives the same numbers in every release.
        state = np.random.RandomState([*divmod(self.seed, 2**32), self.epoch])
        return state.permutation(self.size)

    def _sharer(self) -> Callable[[int], _Share]:
        group = as_group(self._group)
        return partial(self._share, group.index, len(group.ranks))

    def _share(self, index: int, ranks: int, number: int) -> _Share:
        first = number * self.batch_size
        count = min(self.batch_size, self.size - first)
        each, extra = divmod(count, ranks)
        start, length = first + index * each + min(index, extra), each + (index < extra)
        if not length:  # the rank must still take part in the step
            return _Share(first, first + 1, weight=0.0)
        return _Share(start, start + length, weight=length * ranks / count)

    def _settings(self) -> dict[str, Any]:
        names = ("size", "batch_size", "seed", "shuffle", "drop_last")
        return {name: getattr(self, name) for name in names}

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that `batches` has given."""
        if self._is_uncounted:
            raise InvalidValueError(
                "this ElasticSampler can't tell how many of its batches were used, since a loader "
                "fetches ahead. Loop over sampler.batches(loader), not over the loader itself"
            )
        return {"step": self.step, **self._settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, value in self._settings().items():
            if state[name] != value:
                raise MismatchError(
                    f"the ElasticSampler was saved with {name}={state[name]}, and now has {value}, "
                    "so it would give other batches. Make it as it was, or leave it out of the load"
                )
        self.step, self._is_uncounted = state["step"], False
        self._loops += 1
