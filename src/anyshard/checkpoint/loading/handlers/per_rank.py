"""Handlers for `PerRank` state."""

from __future__ import annotations

from typing import Any

from anyshard.checkpoint.loading.matcher import Entry, Handler
from anyshard.checkpoint.loading.saved_state import ABSENT, ByRank
from anyshard.checkpoint.objects import rank_step


class PerRankHandler(Handler):
    """The value that this rank saved, in a group of the same size."""

    _inner: Handler | None = None

    def resolve(self) -> None:
        matcher, (live, saved, path, _), key = self.matcher, self.entry, self.entry.key
        matcher.whole_keys.append(key)
        own = matcher.own_part(saved)
        if own is not ABSENT:
            inner = Entry(live.value, own, (*path, rank_step(matcher.group.index)), True)
            matcher.per_rank_keys.add(inner.key)
            self._inner = matcher.resolve(inner)
        elif isinstance(saved, ByRank):
            count = f"{saved.ranks} rank(s), and {len(matcher.group.ranks)} are loading"
            matcher.missing[key] = f" for this rank (it was saved by {count}; see PerRank's every=)"
        else:
            matcher.missing[key] = "" if saved is ABSENT else " for each rank (drop PerRank)"

    def apply(self) -> Any:
        if self._inner is None:
            return ABSENT
        self.entry.live.value = self._inner.apply()
        return self.entry.live.value


class EveryRankHandler(Handler):
    """`PerRank(every=True)`: the list of the values that all ranks saved."""

    def resolve(self) -> None:
        saved = self.entry.saved
        self._values = [saved.values.get(rank_step(index)) for index in range(saved.ranks)]
        self.matcher.whole_keys.append(self.entry.key)
        self.matcher.request_tensors(self._values)

    def apply(self) -> Any:
        self.entry.live.value = [self.matcher.with_tensors(value) for value in self._values]
        return self.entry.live.value
