"""What a save or an export will hold: each rank's part of it, and the union that they agree on."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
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
from anyshard.formats import buffer_records, tree, values
from anyshard.formats.entries import State, TensorEntry, ValueEntry
from anyshard.formats.stored import DTYPES, Path, is_within, key_of
from anyshard.move.dtypes import dtype_name
from anyshard.state.describe import GlobalTensor, LocalState, describe_alone, describe_by_parts
from anyshard.state.fingerprint import check_presumed_replicas
from anyshard.state.walk import Leaf, ModuleState, name_key
from anyshard.tensor.materialize import unsaved_buffers

_ADVICE = "; wrap plain tensors and values that are meant to differ in anyshard.PerRank"

_Values = list[tuple[Path, bytes]]  # as JSON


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
    quantised weight is stored as it is.
    """

    def __init__(self, state: Any, group: Group, is_checkpoint: bool = False) -> None:
        self._values: _Values = []
        self._versions: dict[str, Any] = {}
        self._group, self._keeps_apart = group, is_checkpoint
        self._named = NamedTensors(opens_quantised=is_checkpoint)
        self._optimizers: list[tuple[Path, torch.optim.Optimizer]] = []
        self._own_keys: set[str] = set()
        self._unsaved_buffers: dict[str, torch.Tensor] = {}  # that are not persistent, by key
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
        self._unsaved_buffers |= hidden_scales(self.local.leaves)
        watchdog.check_not_aborted("saving")
        for local in (self.local, self.own):
            local.require_readable()
            require_within_group(local, group.ranks)
            for key, tensor in local.tensors.items():
                if dtype_name(tensor.dtype) not in DTYPES:
                    raise InvalidTypeError(
                        f"{name_key(key)} is {tensor.dtype}; view it as integers"
                    )

    def _is_own(self, key: str) -> bool:
        return bool(self._own_keys) and is_within(key, self._own_keys)

    def _add(self, state: Any, prefix: Path, buffer_ids: frozenset[int] = frozenset()) -> None:
        for path, value in tree.walk(state, has_handler, prefix):
            if isinstance(value, tree.Plain):
                self._values.append((path, msgspec.json.encode(value.encoded)))
            elif isinstance(value, torch.Tensor):
                self._named.add(Leaf(path, value, id(value) in buffer_ids))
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
                        self._unsaved_buffers[key] = described_part(buffer)
            elif isinstance(value, torch.optim.Optimizer):
                self._optimizers.append((path, value))
            else:
                self._versions |= tree.versions(inner := value.state_dict(), path)
                self._add(as_dict(inner), path)
        self._versions |= tree.versions(state, prefix)

    def agree(self, call: Call, terms: Mapping[str, str]) -> Contents:
        """Merges the ranks' states, or raises on all if they conflict. Collective."""
        headline = f"{call.label} needs the same state from every rank that passes it{_ADVICE}:"
        said = (
            [value for value in self._values if not self._is_own(key_of(value[0]))],
            {key: entry for key, entry in self._versions.items() if not self._is_own(key)},
            bool(self._unsaved_buffers) or any(x.is_buffer for x in self.local.leaves.values()),
        )
        kind = tuple[_Values, dict[str, Any], bool]
        state, answers = describe_by_parts(call, self.local, terms, said, kind, headline)
        agreed = _agreed_values([Answer(each[0], ranks) for each, ranks in answers], headline)
        check_presumed_replicas(call, self.local, state.tensors, headline)
        declared = {
            key: (tensor.sharding, self.local.shards.get(key))
            for key, tensor in state.tensors.items()
            if tensor.owner == key and not tensor.is_presumed
        }
        check_replicas(call, declared)
        versions = {key: entry for (_, each, _), _ in answers for key, entry in each.items()}
        self._any_rank_has_buffers = any(has_buffers for (_, _, has_buffers), _ in answers)
        _require_one_tree(contents := Contents(state.tensors, agreed, versions))
        return contents

    def add_buffer_records(self, call: Call, shared: Contents) -> Contents:
        """`shared` with the records of `formats/buffer_records.py`. Collective.

        A buffer that is not as the first rank's becomes a part of this rank's own state.
        """
        if not self._any_rank_has_buffers:
            return shared
        buffers = {
            key: leaf.value
            for key, leaf in self.local.leaves.items()
            if leaf.is_buffer and self.local.tensors[key].sharding is None
            if len(call.ranks) > 1 and shared.tensors[key].owner == key
        }
        bits, differing, here = compare_with_first(call, self._unsaved_buffers | buffers)
        records: list[tuple[Path, Any]] = []
        unequal = set(differing)
        unsaved = [[k, v] for k, v in bits.items() if k not in shared.tensors and k not in unequal]
        if unsaved:
            records.append((buffer_records.NOT_PERSISTENT, values.encode(unsaved)))
        if saved := [key for key in differing if key in shared.tensors]:
            records.append((buffer_records.DIFFERING, values.encode(saved)))
            records.append((buffer_records.RANKS, {tree.PER_RANK: len(call.ranks)}))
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
        own = Contents(
            describe_alone(call, self.own),
            [(p, msgspec.json.decode(text)) for p, text in self._values if self._is_own(key_of(p))],
            {key: entry for key, entry in self._versions.items() if self._is_own(key)},
        )
        if clashes := [key for key in shared.tensors if self._is_own(key)]:
            raise MismatchError(f"{name_key(clashes[0])} lies within another rank's PerRank")
        _require_one_tree(Contents(shared.tensors | own.tensors, shared.values + own.values, {}))
        return own


def _require_one_tree(contents: Contents) -> None:
    try:
        tree.assemble({key: t.path for key, t in contents.tensors.items()}, contents.values)
    except InvalidValueError as error:
        raise MismatchError(f"between ranks, {error}{_ADVICE}") from None


def _agreed_values(answers: Iterable[Answer[_Values]], headline: str) -> list[tuple[Path, Any]]:
    """The union of the ranks' plain values, or an error that lists those that differ."""
    versions = versions_by_key(
        (path, text, ranks) for said, ranks in answers for path, text in said
    )
    problems = []
    for path, texts in versions.items():
        if len(texts) > 1:
            told = [f"{name_ranks(by)}: {text.decode():.60}" for text, by in texts.items()]
            problems.append(f"{tree.name_path(path)} differs between ranks - {'; '.join(told[:4])}")
    if problems:
        raise MismatchError(list_problems(headline, problems))
    return [(path, msgspec.json.decode(next(iter(texts)))) for path, texts in versions.items()]
