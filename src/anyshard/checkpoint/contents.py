"""What a save or an export will hold: each rank's part of it, and the union that they agree on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import torch

from anyshard.checkpoint import optimizers
from anyshard.checkpoint.buffers import compare_with_first, described_part
from anyshard.checkpoint.hidden_scales import hidden_scales
from anyshard.checkpoint.objects import (
    NamedTensors,
    PerRank,
    as_dict,
    has_handler,
    rank_step,
    require_within_group,
)
from anyshard.checkpoint.optimizers import goes_by_name
from anyshard.checkpoint.replicas import check_replicas
from anyshard.comm import watchdog
from anyshard.comm.call import Answer, Call
from anyshard.comm.job import Group
from anyshard.comm.votes import versions_by_key
from anyshard.errors import (
    InvalidTypeError,
    InvalidValueError,
    MismatchError,
    list_problems,
    name_ranks,
)
from anyshard.formats import buffer_records, tree
from anyshard.formats.entries import State, TensorEntry, ValueEntry
from anyshard.formats.stored import DTYPES, Path, is_within, key_of
from anyshard.move.dtypes import dtype_name
from anyshard.state.describe import GlobalTensor, LocalState, describe_alone, describe_by_parts
from anyshard.state.fingerprint import check_presumed_replicas
from anyshard.state.walk import Leaf, ModuleState, name_key
from anyshard.tensor.materialize import unsaved_buffers

_ADVICE = "; wrap plain tensors and values that are meant to differ in anyshard.PerRank"


class PlainValues(NamedTuple):
    """A state's plain values, each as JSON, and its modules' versions."""

    values: list[tuple[Path, bytes]]
    versions: dict[str, Any]

    def decoded(self) -> list[tuple[Path, Any]]:
        return [(path, msgspec.json.decode(text)) for path, text in self.values]


class Contents(NamedTuple):
    """The tensors, plain values and module versions that a checkpoint will hold."""

    tensors: dict[str, GlobalTensor]
    values: list[tuple[Path, Any]]
    versions: dict[str, Any]

    def entries(self) -> State:
        """The contents as the manifest lists them, with no boxes yet."""
        tensors = [
            TensorEntry(
                t.path, dtype_name(t.dtype), t.shape, [], None if t.owner == key else t.owner
            )
            for key, t in self.tensors.items()
        ]
        return State(tensors, [ValueEntry(*value) for value in self.values], self.versions)


class StateToSave:
    """This rank's tensors and plain values, with each object replaced by its state.

    In a checkpoint, what is within `PerRank` is in `own`, of which no other rank hears, and a
    quantised weight is stored as it is. Without `may_wait`, the caller must check for an abort
    once the accelerator has caught up.
    """

    def __init__(
        self, state: Any, group: Group, is_checkpoint: bool = False, may_wait: bool = True
    ) -> None:
        self._values: list[tuple[Path, bytes]] = []
        self._versions: dict[str, Any] = {}
        self._group, self._keeps_apart = group, is_checkpoint
        self._named = NamedTensors(opens_quantised=is_checkpoint)
        self._optimizers: list[tuple[Path, torch.optim.Optimizer]] = []
        self._own_keys: set[str] = set()
        self.unsaved_buffers: dict[str, torch.Tensor] = {}  # that are not persistent, by key
        self._any_rank_has_buffers = False
        if not (state is None or has_handler(state) or isinstance(state, Mapping | list | tuple)):
            raise InvalidTypeError(
                f"the state to save is a dict, a module or a tensor, not a {type(state).__name__}; "
                "the path comes second"
            )
        self._add(state, ())
        for path, optimizer in self._optimizers:  # now that the parameters have names
            self._add(optimizers.by_name(optimizer, self._named), path)
        leaves = self._named.leaves
        self.own = LocalState({key: leaf for key, leaf in leaves.items() if self._is_own(key)})
        self.local = LocalState({k: leaf for k, leaf in leaves.items() if k not in self.own.leaves})
        self.unsaved_buffers |= hidden_scales(self.local.leaves)
        if may_wait:
            watchdog.check_not_aborted("saving")
        for local in (self.local, self.own):
            local.require_readable()
            require_within_group(local, group.ranks)
            for dtype, key in {tensor.dtype: key for key, tensor in local.tensors.items()}.items():
                if dtype_name(dtype) not in DTYPES:
                    raise InvalidTypeError(f"{name_key(key)} is {dtype}; view it as integers")

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [optimizer for _, optimizer in self._optimizers]

    @property
    def has_own_state(self) -> bool:
        return bool(self._own_keys)

    def shared_values(self) -> PlainValues:
        return self._plain_values(is_own=False)

    def own_values(self) -> PlainValues:
        return self._plain_values(is_own=True)

    def _plain_values(self, is_own: bool) -> PlainValues:
        if not self._own_keys:
            return PlainValues([], {}) if is_own else PlainValues(self._values, self._versions)
        return PlainValues(
            [value for value in self._values if self._is_own(key_of(value[0])) == is_own],
            {key: entry for key, entry in self._versions.items() if self._is_own(key) == is_own},
        )

    def _is_own(self, key: str) -> bool:
        return bool(self._own_keys) and is_within(key, self._own_keys)

    def _add(self, state: Any, prefix: Path, buffer_ids: frozenset[int] = frozenset()) -> None:
        for path, value in tree.walk(state, has_handler, prefix):
            if isinstance(value, torch.Tensor):
                self._named.add(Leaf(path, value, id(value) in buffer_ids))
            elif isinstance(value, tree.Plain):
                self._values.append((path, msgspec.json.encode(value.encoded)))
            elif isinstance(value, PerRank):
                size, below = len(self._group.ranks), (*path, rank_step(self._group.index))
                self._values.append((path, msgspec.json.encode({tree.PER_RANK: size})))
                if self._keeps_apart:
                    self._own_keys.add(key_of(below))
                self._add(value.value, below)
            elif isinstance(value, torch.nn.Module):
                module = ModuleState(value)
                self._add(module.bare(), path, module.buffer_ids)
                for name, buffer in unsaved_buffers(value).items():
                    key = key_of((*path, module.bare_prefix(name)))
                    if not buffer.is_meta and not self._is_own(key):
                        self.unsaved_buffers[key] = described_part(buffer)
            elif goes_by_name(value):
                self._optimizers.append((path, value))
            else:
                self._versions |= tree.versions(inner := value.state_dict(), path)
                self._add(as_dict(inner), path)
        self._versions |= tree.versions(state, prefix)

    def agree(self, call: Call, terms: Mapping[str, str]) -> Contents:
        """Merges the ranks' states, or raises on all if they conflict. Collective."""
        headline = _headline(call)
        has_buffers = any(leaf.is_buffer for leaf in self.local.leaves.values())
        said = self.shared_values(), has_buffers or bool(self.unsaved_buffers)
        kind = tuple[PlainValues, bool]
        state, answers = describe_by_parts(call, self.local, terms, said, kind, headline)
        agreed = _agreed_values([Answer(each[0], ranks) for each, ranks in answers], headline)
        check_presumed_replicas(call, self.local, state.tensors, headline)
        declared = {
            key: (tensor.sharding, self.local.shards.get(key))
            for key, tensor in state.tensors.items()
            if tensor.owner == key and not tensor.is_presumed
        }
        check_replicas(call, declared)
        self._any_rank_has_buffers = any(has_buffers for (_, has_buffers), _ in answers)
        _require_one_tree(contents := Contents(state.tensors, agreed.decoded(), agreed.versions))
        return contents

    def merge_values(
        self, call: Call, answers: list[Answer[PlainValues]], tensors: dict[str, GlobalTensor]
    ) -> PlainValues:
        """As `agree`, for the values of ranks that have agreed on `tensors` before."""
        if len(answers) == 1:
            return answers[0].value
        agreed = _agreed_values(answers, _headline(call))
        _require_one_tree(Contents(tensors, agreed.decoded(), {}))
        return agreed

    def plain_buffers(self, call: Call, shared: Contents) -> dict[str, torch.Tensor]:
        """The modules' buffers of which each rank may have values of its own."""
        return {
            key: leaf.value
            for key, leaf in self.local.leaves.items()
            if leaf.is_buffer and self.local.tensors[key].sharding is None
            if len(call.ranks) > 1 and shared.tensors[key].owner == key
        }

    def add_buffer_records(self, call: Call, shared: Contents) -> Contents:
        """`shared` with the records of `formats/buffer_records.py`. Collective.

        A buffer that is not as the first rank's becomes a part of this rank's own state.
        """
        if not self._any_rank_has_buffers:
            return shared
        buffers = self.plain_buffers(call, shared)
        bits, differing, here = compare_with_first(call, self.unsaved_buffers | buffers)
        unequal = set(differing)
        unsaved = {k: v for k, v in bits.items() if k not in shared.tensors and k not in unequal}
        saved = [key for key in differing if key in shared.tensors]
        records = buffer_records.as_values(unsaved, saved, len(call.ranks))
        if own_keys := [key for key in here if key in buffers]:
            below = (*buffer_records.RANKS, rank_step(call.index))
            self._own_keys.add(key_of(below))
            leaves = {key_of((*below, k)): Leaf((*below, k), buffers[k]) for k in own_keys}
            self.own = LocalState({**self.own.leaves, **leaves})
        return shared._replace(values=shared.values + records)

    def own_contents(self, call: Call, shared: Contents) -> Contents | None:
        """What is within `PerRank`, if anything is. Not collective."""
        if not self._own_keys:
            return None
        plain = self.own_values()
        own = Contents(describe_alone(call, self.own), plain.decoded(), plain.versions)
        if clashes := [key for key in shared.tensors if self._is_own(key)]:
            raise MismatchError(f"{name_key(clashes[0])} lies within another rank's PerRank")
        _require_one_tree(Contents(shared.tensors | own.tensors, shared.values + own.values, {}))
        return own


def _require_one_tree(contents: Contents) -> None:
    try:
        tree.assemble({key: t.path for key, t in contents.tensors.items()}, contents.values)
    except InvalidValueError as error:
        raise MismatchError(f"between ranks, {error}{_ADVICE}") from None


def _headline(call: Call) -> str:
    return f"{call.label} needs the same state from every rank that passes it{_ADVICE}:"


def _agreed_values(answers: Sequence[Answer[PlainValues]], headline: str) -> PlainValues:
    """The union of the ranks' plain values, or an error that lists those that differ."""
    versions = versions_by_key(
        (path, text, ranks) for said, ranks in answers for path, text in said.values
    )
    problems = []
    for path, texts in versions.items():
        if len(texts) > 1:
            told = [f"{name_ranks(by)}: {text.decode():.60}" for text, by in texts.items()]
            problems.append(f"{tree.name_path(path)} differs between ranks - {'; '.join(told[:4])}")
    if problems:
        raise MismatchError(list_problems(headline, problems))
    return PlainValues(
        [(path, next(iter(texts))) for path, texts in versions.items()],
        {key: entry for said, _ in answers for key, entry in said.versions.items()},
    )
