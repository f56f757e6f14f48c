"""The part of a load that goes through a module's own `load_state_dict`: extra state, and hooks.

Most tensors are filled in place. Those below a hook that may change them are read into new tensors,
which `load_state_dict` then gets, so the hook runs once and sees what it would have seen.
"""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Collection, Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from anyshard.checkpoint.objects import memory_of
from anyshard.errors import InvalidValueError, MismatchError
from anyshard.formats import manifest, values
from anyshard.formats.stored import Path, Stored, StoredTensor, is_within, key_of
from anyshard.move.dtypes import named_dtype
from anyshard.rules import Resolution, View
from anyshard.runtime import (
    devices,
    memory,
    module_private,
    tensor_private,
)
from anyshard.state.walk import ModuleState

_NEUTRAL_HOOK_PACKAGES = (
    "anyshard.",
    "torch.distributed.",
)  # whose hooks leave keys and values as they are


class _HookedModule(NamedTuple):
    """A submodule with load hooks that may change keys or values."""

    name: str  # the prefix of its keys in the module's state dict
    homes: tuple[str, ...]  # the Python modules that define its hooks
    is_before: bool  # whether a hook runs before its values are copied


class LoadResult(NamedTuple):
    """What `load_state_dict` made of the keys below hooks."""

    missing: list[str]
    left: list[str]
    taken: list[str]


class ModuleLoader:
    """The part of a load that runs one module's hooks.

    A *name* is a key of the module's state dict. A *key* is that tensor's place in the checkpoint.
    """

    def __init__(self, module: nn.Module, path: Path, tensors: Mapping[str, StoredTensor]) -> None:
        self.module, self.path, self.state = module, path, ModuleState(module)
        self.prefix = f"{key_of(path)}." if path else ""
        for name, value in self.state.values.items():
            if nn.parameter.is_lazy(value) and (saved := tensors.get(self.key(name))):
                value.materialize(saved.shape)
        self.copies = set(_hook_copies(self.state))
        self.hooked = {self._scope(each.name): each for each in _hooked(module)}
        self.staged: dict[str, Any] = {}  # by key, what is passed below the hooks
        self.scopes: list[str] = []  # the keys of the submodules whose hooks get their say
        self.result = LoadResult([], [], [])

    def key(self, name: str) -> str:
        return self.prefix + self.state.bare_names[name]

    def _scope(self, name: str) -> str:
        return (self.prefix + self.state.bare_prefix(name)).removesuffix(".")

    def choose_scopes(
        self,
        found: Resolution,
        harmless: Container[str],
        upgraders: tuple[str, ...],
        stored: Stored,
    ) -> list[str]:
        """Chooses the outermost submodules whose load hooks must run, and returns their keys.

        A user's hook always runs. One from the `upgraders` packages runs only if the file looks
        old.
        """
        unused = [key for key in found.unused if key not in harmless]
        for scope, hooked in self.hooked.items():
            if self.scopes and is_within(scope, self.scopes):
                continue
            if all(home.startswith(upgraders) for home in hooked.homes):
                lacks, has_more, is_wrong = (
                    any(is_within(key, [scope]) for key in keys)
                    for keys in (found.missing, unused, found.misfits)
                )
                live = module_private.metadata(self.state.values).get(hooked.name[:-1])
                is_old = self._version(stored, hooked.name, live) != live
                if is_wrong or not (has_more or (lacks and (is_old or found.unused))):
                    continue
            self.scopes.append(scope)
        below = self.below_hooks() if self.scopes else {}
        tied = set(map(id, below.values()))
        if sum(id(value) in tied for value in self.state.values.values()) > len(below):
            self.scopes = [whole := self._scope("")]  # the order of the copies decides a tie
            self.hooked.setdefault(whole, _HookedModule("", (), False))
        return self.scopes

    def _version(self, stored: Stored, name: str, live: Any) -> Any:
        """A submodule's saved version.

        As in PyTorch, a foreign file that records none counts as old.
        """
        if (saved := stored.versions.get(self._scope(name))) is not None:
            return values.decode(saved)
        is_current = stored.format in (manifest.FORMAT, "dcp") or bool(stored.versions)
        return (
            live
            if is_current or (stored.format == "safetensors" and not stored.is_published)
            else {}
        )

    def below_hooks(self) -> dict[str, torch.Tensor]:
        """The module's tensors within `scopes`, by key."""
        tensors = ((self.key(name), leaf.value) for name, leaf in self.state.tensors().items())
        return {key: tensor for key, tensor in tensors if is_within(key, self.scopes)}

    def stage(
        self, found: Resolution, others: Container[str], stored: Stored
    ) -> dict[str, tuple[View, torch.Tensor]]:
        """Makes the tensors that the hooks get. `others` are entries that come back whole."""
        live, made = self.below_hooks(), {}
        is_in_place = not self.copies and not any(each.is_before for each in self.hooked.values())
        lacking: dict[Any, torch.Tensor] = {}
        for key, tensor in live.items():
            if key not in found.views:  # a hook may give it a source of its shape
                lacking.setdefault(tuple(tensor.shape), tensor)
        misfits = {key: view for key, (view, _) in found.misfits.items() if key in live}
        unused = {k: v for k, v in found.unused.items() if is_within(k, self.scopes)}
        for key, view in (
            {k: found.views[k] for k in live if k in found.views} | misfits | unused
        ).items():
            if key not in live and is_within(key, others):
                continue
            like = live[key] if key in found.views else lacking.get(view.shape)
            kinds = [named_dtype(stored.tensors[name].dtype) for name in view.sources]
            dtype = kinds[0] if len(set(kinds)) == 1 else getattr(like, "dtype", torch.float32)
            if like is None:
                tensor = memory.empty(view.shape, dtype, devices.CPU)
            elif is_in_place and key in found.views:
                tensor = like
            else:
                tensor = torch.empty_like(like.detach(), dtype=dtype)
            made[key], self.staged[key] = (view, tensor), tensor
        return made

    def finish(self, made: Mapping[str, Any], dropped: Collection[str], stored: Stored) -> None:
        """Calls `load_state_dict` if anything needs it.

        Args:
            made: by name, extra state and what state_dict hooks put in place of tensors.
            dropped: the names for which there is nothing to give.
        """
        if not (made or dropped or self.scopes):
            return
        names = {self.key(name): name for name in self.state.values}
        state = {
            n: v for n, v in self.state.values.items() if not is_within(self.key(n), self.scopes)
        }
        state |= {n: v for n, v in made.items() if n in state or n not in self.copies}
        for key, value in self.staged.items():
            scope = next(scope for scope in self.scopes if is_within(key, [scope]))
            rest = key[len(scope) :].removeprefix(".") if scope else key
            state[names.setdefault(key, self.hooked[scope].name + rest)] = value
        state = {name: value for name, value in state.items() if name not in dropped}
        metadata = {
            name: self._version(stored, _as_prefix(name), live)
            if is_within(self._scope(_as_prefix(name)), self.scopes)
            else live
            for name, live in module_private.metadata(self.state.values).items()
        }
        unsourced = {
            k: tensor_private.version(t)
            for k, t in self.below_hooks().items()
            if k not in self.staged
        }
        with _keeping_parameters(self.module):
            said = self._load_state_dict(module_private.with_metadata(state, metadata))
        missing, unexpected = said or self._infer(unsourced, names)
        keys = {name: key for key, name in names.items()}
        left = [
            keys.get(name, self.prefix + name) for name in unexpected if name not in self.copies
        ]
        left = [key for key in left if is_within(key, self.scopes)]
        self.result = LoadResult(self._lacking(missing), left, list(self.staged.keys() - set(left)))
        self._require_taken([name for name in unexpected if name in self.copies], state)

    def _load_state_dict(self, state: dict[str, Any]) -> tuple[list[str], list[str]] | None:
        """Calls the module's method.

        Returns the missing and unexpected names, if they can be seen.
        """
        results: list[Any] = []
        error_lists: list[list[str]] = []  # PyTorch shares one list among all hooks of a call
        counts: list[int] = []  # of its errors when the copying ended

        def before(*arguments: Any) -> None:
            error_lists.append(arguments[-1])

        def after(_: nn.Module, keys: Any) -> None:
            results.append(keys)
            counts.append(len(error_lists[-1]) if error_lists else 0)

        parameters = inspect.signature(self.module.load_state_dict).parameters.values()
        takes_strict = any(p.name == "strict" or p.kind is p.VAR_KEYWORD for p in parameters)
        options = {"strict": False} if takes_strict else {}
        with ExitStack() as hooks:
            for module in self.module.modules():
                if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                    hooks.enter_context(module.register_load_state_dict_pre_hook(before))
            hooks.enter_context(self.module.register_load_state_dict_post_hook(after))
            try:
                returned = self.module.load_state_dict(state, **options)
            except RuntimeError as error:
                if not _is_pytorchs_summary(error):
                    raise
                # A class may insist on strict=True. If only keys were missing or unexpected, that
                # is no failure here, since they are reported later.
                if not counts or counts[-1]:
                    raise MismatchError(f"{error}\nThe target is partly loaded") from error
            else:
                if hasattr(returned, "missing_keys"):
                    results.append(returned)
        plain = module_private.without_hidden_steps
        if not results:
            return None
        missing, unexpected = results[-1]
        return [plain(name) for name in missing], [plain(name) for name in unexpected]

    def _infer(
        self, unsourced: Mapping[str, int], names: Mapping[str, str]
    ) -> tuple[list[str], list[str]]:
        """Missing and unexpected names, going by which tensors with no source were written."""
        live = self.below_hooks()
        missing = [
            k for k, before in unsourced.items() if tensor_private.version(live[k]) == before
        ]
        extra = [name for key, name in names.items() if name not in self.state.values]
        return [names[key] for key in missing], extra if len(missing) == len(unsourced) else []

    def _lacking(self, missing: list[str]) -> list[str]:
        """The keys below hooks that got no value under any of their names."""
        state, absent = self.state.values, set(missing)
        given = {id(value) for name, value in state.items() if name not in absent}
        names = [name for name in missing if name in state and id(state[name]) not in given]
        keys = [*map(self.key, names), *(self.prefix + n for n in missing if n not in state)]
        return [key for key in keys if is_within(key, self.scopes)]

    def _require_taken(self, left: list[str], state: Mapping[str, Any]) -> None:
        again = self.module.state_dict(keep_vars=True) if left else {}  # an unregistered tensor
        if lost := [n for n in left if memory_of(again[n], n) != memory_of(state[n], n)]:
            raise InvalidValueError(
                f"{type(self.module).__name__} is only partly loaded: a state_dict hook makes "
                f"{lost[:12]}, and its load_state_dict does not take them back; register a hook "
                "that does"
            )

    def widened(self, name: str, saved: StoredTensor | None) -> torch.Tensor:
        """A hook's copy, in a dtype wide enough that loading through it loses no precision.

        `saved` is None if the checkpoint has it under another key, which rules will map.
        """
        own: Any = self.module
        for step in name.split("."):
            own = getattr(own, step, None)
        copy: torch.Tensor = self.state.values[name]
        dtype = named_dtype(saved.dtype) if saved else getattr(own, "dtype", copy.dtype)
        if dtype.is_floating_point and copy.is_floating_point() and dtype.itemsize >= copy.itemsize:
            return copy.detach().to(dtype)
        return copy


@contextmanager
def _keeping_parameters(module: nn.Module) -> Iterator[None]:
    """A parameter that the block replaces, as `assign=True` does, is filled and put back."""
    tables = [module_private.tensor_slots(each)[0] for each in module.modules()]
    before = [(table, name, old) for table in tables for name, old in table.items()]
    yield
    for table, name, old in before:
        if old is None or (new := table.get(name)) is None or new is old:
            continue
        if not (old.is_meta or new.is_meta) and (new.shape, new.dtype) == (old.shape, old.dtype):
            with torch.no_grad():
                table[name] = old.copy_(new)


def _is_pytorchs_summary(error: RuntimeError) -> bool:
    """Whether `Module.load_state_dict` itself raised this, to list what it could not load."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_code is nn.Module.load_state_dict.__code__


def _as_prefix(name: str) -> str:
    return f"{name}." if name else ""


def _hooked(module: nn.Module) -> Iterator[_HookedModule]:
    """Outer submodules come first."""
    for name, inner in module.named_modules(remove_duplicate=False):
        before, after = (
            [home for home in homes if not home.startswith(_NEUTRAL_HOOK_PACKAGES)]
            for homes in module_private.homes_of_load_hooks(inner, is_top=inner is module)
        )
        if before or after:
            prefix = module_private.without_hidden_steps(_as_prefix(name))
            yield _HookedModule(prefix, (*before, *after), bool(before))


def _hook_copies(module: ModuleState) -> list[str]:
    """The names of tensors that state_dict hooks made, which only `load_state_dict` takes back."""
    live, found = module.own_tensors, []
    for name, leaf in module.tensors().items():
        if id(leaf.value) in live:
            continue
        if leaf.value.is_meta:
            raise InvalidValueError(
                f"a state_dict hook stands between {name!r} and the module's own tensor, which "
                "would stay on the meta device; call anyshard.materialize(model) before loading"
            )
        if leaf.is_copy or type(leaf.value) not in (torch.Tensor, nn.Parameter):
            found.append(name)
    return found
