"""Loads an optimizer's state by parameter name. `checkpoint/optimizers.py` has the layout."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from anyshard.checkpoint import low_bit_moments
from anyshard.checkpoint.loading.saved_state import substitute
from anyshard.checkpoint.objects import NamedTensors
from anyshard.checkpoint.optimizers import MEMBER_FIELDS, OptimizedParameter, parameters_of
from anyshard.formats.runs import deepspeed
from anyshard.formats.stored import StoredTensor
from anyshard.formats.tree import TensorSlot
from anyshard.move.dtypes import named_dtype
from anyshard.rules.resolution import near_miss
from anyshard.runtime import devices, memory
from anyshard.tensor.local import as_local, local_part
from anyshard.tensor.subclasses import is_wrapper

_COUNTERS = ("step", "mu_product", "eta", "mu")  # scalars, even where the parameter is one too

# Those of PyTorch's Adam that DeepSpeed's own kernels don't have. They stay as they are.
_IMPLEMENTATION_FIELDS = (
    *("foreach", "fused", "capturable", "differentiable"),
    *("amsgrad", "maximize", "decoupled_weight_decay"),
)


class _SavedMember(NamedTuple):
    """A parameter in the checkpoint."""

    group: int
    state: Any  # None if it had none
    form: list[Any] | None  # its dtype and shape, which PyTorch's checkpoints don't record


class OptimizerLoader:
    """Matches an optimizer with its saved state. It changes nothing until `finish`.

    Args:
        saved_keys: the saved key of each tensor under the rules, or None if they rearrange it.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        key: str,
        saved: Any,
        tensors: Mapping[str, StoredTensor],
        names: NamedTensors,
        saved_keys: Mapping[str, str | None],
    ) -> None:
        self.targets: dict[str, torch.Tensor] = {}  # to be filled, by their keys in the checkpoint
        self.missing: dict[str, str] = {}  # each with a hint
        self.problems: list[str] = []
        self.unclaimed: list[str] = []
        self.saved_groups: list[dict[str, Any]] = []
        self.saved_positions: list[int | None] = []  # of each group; None if it was not saved
        self.optimizer, self.key, self._saved, self._tensors = optimizer, key, saved, tensors
        self._prefix = f"{key}." if key else ""
        self._low_bit = low_bit_moments.IS_SIGNED if low_bit_moments.has_them(optimizer) else {}
        self._states: dict[int, Any] = {}
        self._settings: dict[int, dict[str, Any]] = {}
        parameters = list(parameters_of(optimizer, names))
        try:
            groups = saved["param_groups"]
            self._groups = dict(groups if isinstance(groups, dict) else enumerate(groups))
            members = dict(self._saved_parameters(saved.get("state", {}), parameters))
        except (LookupError, TypeError, AttributeError):
            self._saved = None
            self.missing[f"{self._prefix}param_groups"] = " (it has no optimizer there)"
            return
        if all(name.startswith("#") for name in members) and len(members) != len(parameters):
            self.problems.append(
                f"the optimizer {key!r} was saved with no names, so its state goes by position, "
                f"but it had {len(members)} parameter(s) and now has {len(parameters)}"
            )
        self._match(parameters, members, saved_keys)

    def _saved_parameters(
        self, states: Mapping[Any, Any], parameters: list[OptimizedParameter]
    ) -> Iterator[tuple[str, _SavedMember]]:
        """Each saved parameter, by name.

        PyTorch's own files number them, and may list names too. Those are used if any is known
        here.
        """
        given = {
            number: name
            for group in self._groups.values()
            for number, name in zip(group["params"], group.get("param_names") or (), strict=False)
            if isinstance(number, int)
        }
        known = {p.given for p in parameters} | {n for p in parameters for _, n in p.names}
        if known.isdisjoint(given.values()) or len(set(given.values())) < len(given):
            given = {}
        for index, group in self._groups.items():
            listed = group["params"]
            for name in listed:
                state = states.get(name, states.get(str(name)))
                form = listed[name] if isinstance(listed, dict) else None
                called = given.get(name, f"#{name}") if isinstance(name, int) else name
                yield called, _SavedMember(index, state, form)

    def _match(
        self,
        parameters: list[OptimizedParameter],
        members: dict[str, _SavedMember],
        saved_keys: Mapping[str, str | None],
    ) -> None:
        claimed: set[str] = set()
        absent, origins = [], dict[int, dict[int, str]]()
        for parameter in parameters:
            found = _matches(parameter, members, saved_keys)
            if not found or claimed.intersection(found):
                absent.append(parameter)
                continue
            claimed.update(found)
            if len(stateful := sorted({name for name in found if members[name].state})) > 1:
                self.problems.append(
                    f"{' and '.join(map(repr, stateful))} are tied in the target, but the "
                    f"optimizer {self.key!r} has state for each; untie them, or load the model "
                    "without the optimizer"
                )
            if members[found[0]].state and any(
                saved_keys.get(k, k) is None for k, _ in parameter.names
            ):
                self.problems.append(
                    f"the rules rearrange {parameter.name!r}, and its state in the optimizer "
                    f"{self.key!r} cannot follow; load the model without the optimizer"
                )
            origins.setdefault(parameter.group, {})[members[found[0]].group] = parameter.name
            self._states[parameter.position] = self._state(parameter, members[found[0]])
        rest = [name for name in members if name not in claimed]
        self.unclaimed = [f"{self._prefix}state.{name}" for name in rest if members[name].state]
        if rest and not claimed and not any(p.names or p.given for p in parameters):
            self.problems.append(
                f"the state of the optimizer {self.key!r} goes by parameter name, and its "
                "parameters have none: load their module in the same call, or build the "
                "optimizer from named_parameters()"
            )
            self.unclaimed, absent = [], []
        for parameter in absent:
            hint = near_miss(parameter.name, rest) if len(self.missing) < 20 else ""
            self.missing[f"{self._prefix}state.{parameter.name}"] = hint
        for index, group in enumerate(self.optimizer.param_groups):
            if not group["params"] and index in self._groups:
                origins[index] = {index: ""}
        for index, sources in origins.items():
            self._settings[index] = self._hyperparameters(index, sources)
        if origins:
            positions = {index: position for position, index in enumerate(self._groups)}
            self.saved_groups = list(self._groups.values())
            self.saved_positions = [
                positions[next(iter(origins[index]))] if index in origins else None
                for index in range(len(self.optimizer.param_groups))
            ]
        self._rest = substitute(
            {k: v for k, v in self._saved.items() if k not in ("kind", "state", "param_groups")},
            lambda slot: self._target(slot, None),
        )

    def _hyperparameters(self, index: int, sources: dict[int, str]) -> dict[str, Any]:
        live = self.optimizer.param_groups[index]
        first, *others = (
            {field: value for field, value in self._groups[i].items() if field not in MEMBER_FIELDS}
            for i in sources
        )
        if any(other != first for other in others):
            self.problems.append(
                f"group {index} of the optimizer {self.key!r} has "
                f"{' and '.join(map(repr, sources.values()))}, which were saved in groups with "
                "different hyperparameters; group the parameters as they were"
            )
        if (kind := self._saved.get("kind")) != type(self.optimizer).__name__:
            kept = _IMPLEMENTATION_FIELDS if kind == deepspeed.KIND else ()
            for field in [f for f in self.optimizer.defaults if f not in first and f not in kept]:
                hint = f" (it was saved from a {kind})" if kind else ""
                self.missing[f"{self._prefix}param_groups.{index}.{field}"] = hint
        return {
            field: substitute(value, lambda slot, at=field: self._target(slot, live.get(at)))  # type: ignore[misc]
            for field, value in first.items()
        }

    def _state(self, parameter: OptimizedParameter, member: _SavedMember) -> Any:
        tensor, shape = parameter.tensor, tuple(parameter.tensor.shape)
        saved_shape = (
            tuple(member.form[1]) if member.form else self._implied_shape(member.state, shape)
        )
        if member.state and saved_shape != shape:
            self.problems.append(
                f"the optimizer {self.key!r} has state for {parameter.name!r} of shape "
                f"{saved_shape} in the source, but its shape is {shape} in the target"
            )
            return None
        live = self.optimizer.state.get(tensor, {})

        def place(field: str) -> Callable[[TensorSlot], torch.Tensor]:
            def target(slot: TensorSlot) -> torch.Tensor:
                if field in self._low_bit:
                    return self.targets.setdefault(slot.key, low_bit_moments.blank(tensor))
                stored = self._tensors[slot.key]
                present = live.get(field) if slot is member.state[field] else None
                if not stored.shape and (shape or field in _COUNTERS):
                    return self._target(slot, present)
                # State in the parameter's dtype follows it. Master copies and counts keep theirs.
                dtype = named_dtype(stored.dtype)
                if dtype.is_floating_point and (not member.form or stored.dtype == member.form[0]):
                    dtype = tensor.dtype
                return self._target(slot, present, tensor, dtype)

            return target

        return member.state and {f: substitute(v, place(f)) for f, v in member.state.items()}

    def _implied_shape(self, state: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The saved parameter's shape: `shape`, unless its state rules that out."""
        for slot in (state or {}).values():
            found = self._tensors[slot.key].shape if isinstance(slot, TensorSlot) else ()
            if len(found) == len(shape) and any(map(lambda a, b: a not in (1, b), found, shape)):
                return found
        return shape

    def _target(
        self,
        slot: TensorSlot,
        present: Any,
        like: torch.Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        """The tensor to fill: the `present` one if it fits, or else a new one."""
        if slot.key in self.targets:  # a hyperparameter of a group that has since been split
            return self.targets[slot.key]
        stored = self._tensors[slot.key]
        shape, dtype = stored.shape, dtype or named_dtype(stored.dtype)
        if like is None:  # always new: groups may now share a learning rate that they didn't
            has_device = isinstance(present, torch.Tensor) and not present.is_meta
            tensor = torch.empty(
                shape, dtype=dtype, device=present.device if has_device else devices.CPU
            )
        else:
            tensor = state_tensor(like, shape, dtype, present)
        self.targets[slot.key] = tensor
        return tensor

    def finish(self) -> None:
        """Hands the filled state to the optimizer. What the checkpoint lacks stays as it is."""
        if self._saved is None:
            return
        optimizer, groups, tensors = self.optimizer, [], list[torch.Tensor]()
        for index, group in enumerate(optimizer.param_groups):
            numbers = list(range(len(tensors), len(tensors) + len(group["params"])))
            kept = group
            if index in self._settings:
                kept = {
                    k: v for k, v in group.items() if k in optimizer.defaults or k in MEMBER_FIELDS
                }
            groups.append({**kept, **self._settings.get(index, {}), "params": numbers})
            tensors += group["params"]
        for number, state in self._states.items():
            for field in self._low_bit.keys() & (state or {}).keys():
                optimizer.state[tensors[number]].pop(field, None)  # which makes room
                state[field] = low_bit_moments.quantised(
                    optimizer, tensors[number], field, state[field]
                )
        states = {
            number: state
            for number, tensor in enumerate(tensors)
            if (state := self._states.get(number, optimizer.state.get(tensor)))
        }
        shared = self._rest.pop("shared_state", {})
        optimizer.load_state_dict({**self._rest, "state": states | shared, "param_groups": groups})
        # That casts state to the parameter's dtype, and garbles strings. Undo both.
        for number, state in states.items():
            live = optimizer.state[tensors[number]]
            for field in state.keys() & live.keys():
                saved, now = state[field], live[field]
                if not isinstance(now, torch.Tensor):
                    live[field] = saved if _holds_text(saved) else now
                elif isinstance(saved, torch.Tensor) and saved.dtype != now.dtype:
                    live[field] = now if field == "step" else saved.to(now.device)


def state_tensor(
    parameter: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype, present: Any
) -> torch.Tensor:
    """A tensor to fill with a parameter's state: `present` if it fits, or one sharded to match."""
    if isinstance(present, torch.Tensor) and (present.shape, present.dtype) == (shape, dtype):
        return present
    if parameter.shape != shape:
        return parameter.detach().new_zeros(shape, dtype=dtype)  # as optimizers make such state
    if is_wrapper(local_part(parameter)):  # which gives a plain tensor only for this operator
        return torch.zeros_like(parameter.detach(), dtype=dtype)
    tensor = torch.empty_like(parameter.detach(), dtype=dtype)
    for part in as_local(tensor, "an optimizer's state").shards.parts:
        memory.prefer_huge_pages(part)
    return tensor


def _holds_text(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str)


def _matches(
    parameter: OptimizedParameter,
    members: Mapping[str, _SavedMember],
    saved_keys: Mapping[str, str | None],
) -> list[str]:
    """The saved names that stand for a parameter: several, if it is tied."""
    keys = [saved_keys.get(key) or key for key, _ in parameter.names]
    shorter = [short for _, short in parameter.names]
    given = [parameter.given] if parameter.given else []
    for candidates in (keys, shorter, given, [f"#{parameter.position}"]):
        if found := [name for name in candidates if name in members]:
            return found
    if given and not keys:  # it was saved beside its module, whose key comes first
        found = [name for name in members if name.partition(".")[2] == parameter.given]
    return found if len(found) == 1 else []
