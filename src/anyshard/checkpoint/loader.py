"""`Loader`: one rank's side of a load. It decides what fills each target, and makes room for it."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import torch

from anyshard.checkpoint import meta
from anyshard.checkpoint.computed import with_recipes
from anyshard.checkpoint.fill import Filler, Target, Want
from anyshard.checkpoint.hub.loading import Translation, Translator
from anyshard.checkpoint.modules import Verdict
from anyshard.checkpoint.optimizers import Restoration
from anyshard.checkpoint.read import check_cast, stored_dtype
from anyshard.checkpoint.restore_objects import Binding
from anyshard.checkpoint.saved_state import saved_state
from anyshard.checkpoint.source import Source
from anyshard.comm.call import Call
from anyshard.comm.job import Group
from anyshard.errors import InvalidValueError, MismatchError, list_problems
from anyshard.formats.stored import is_within
from anyshard.geometry.partition import partition
from anyshard.move.dtypes import named_dtype
from anyshard.rules import Rule, View
from anyshard.rules.recipes import is_computed, real_sources
from anyshard.runtime import devices, memory
from anyshard.state.describe import (
    TARGET,
    GlobalTensor,
    LocalState,
    describe_alone,
    describe_by_parts,
)
from anyshard.state.match import Match, match
from anyshard.state.walk import Leaf, name_key
from anyshard.tensor.local import as_local

_MAX_REPEATS = 1 << 30  # bytes that new tensors may take beyond the size of the files


class Options(NamedTuple):
    rules: tuple[Rule, ...]
    strict: bool
    cap: int
    may_lack: bool = False  # whether a strict load lets a model have parts that the file lacks


class _Asked(msgspec.Struct, array_like=True):
    """What a rank asks of a checkpoint, besides its tensors."""

    scopes: list[str]  # the entries in which a tensor that nothing takes is unexpected
    whole: list[str]  # the entries within those that come back whole
    optimizers: list[str]
    wants_all: bool
    has_hooks: bool
    translation: Translation
    computations: int


class _Findings(msgspec.Struct, array_like=True):
    """How the checkpoint fits what a rank asks for. It is usually the same on all."""

    missing: dict[str, str]  # each with a hint
    problems: list[str]
    unclaimed: dict[str, list[str]]  # for each optimizer, the saved parameters that it lacks


class Loader:
    def __init__(self, source: Source, into: Any, options: Options, group: Group) -> None:
        self.stored, self.options = source.stored, options
        self.want: dict[str, GlobalTensor] = {}  # of all ranks, and this rank's own
        self.own: dict[str, Want] = {}  # what this rank fills
        self.scopes: set[str] = set()  # of any rank: modules whose hooks decide what they take
        self.missing: dict[str, str] = {}
        self.unexpected: list[str] = []
        self.warnings: list[str] = []
        self.translation = Translation()
        self._saved, self._wants_all = saved_state(self.stored), into is None
        self.binding = Binding(into, self._saved, self.stored, group.index, len(group.ranks))
        self._local = LocalState(self.binding.leaves, TARGET)
        self._local.require_writable(allow_meta=True)
        self._translator = Translator(
            source, options.rules, self.binding.modules, self.binding.leaves
        )
        self._views: dict[str, View] = {}  # for the keys of `want` that are filled
        self._restorations: list[Restoration] = []
        self._renamed: dict[str, View] | None = None  # the whole checkpoint, after the rules
        self._extras: dict[str, View] = {}  # the tensors that the load makes
        self.found = Match()
        self._harmless: set[str] = set()
        self._computations = 0  # the most that any rank has
        self._blanks, self._rank = meta.Blanks(), group.rank

    def match(self, call: Call) -> None:
        """Decides what fills each target, or refuses on every rank. Collective."""
        asked = self._describe(call)
        if all(each.wants_all for each in asked):
            self.found = self._everything()
        else:
            self.found = self._match_tensors({key for each in asked for key in each.optimizers})
        self._harmless, excused = set(self.translation.harmless), set(self.translation.excused)
        self._computations = max(each.computations for each in asked)
        found = self.found
        found.missing = [key for key in found.missing if key not in excused]
        if any(each.has_hooks for each in asked):
            answers = call.step(self._choose_scopes, list[str])
            self.scopes = {scope for scopes, _ in answers for scope in scopes}
        scopes = {key for each in asked for key in each.scopes}
        taken = {key for each in asked for key in each.whole} | self.scopes
        self.unexpected = [
            key for key in found.unexpected if is_within(key, scopes) and not is_within(key, taken)
        ]
        problems = self.translation.problems + self._compare_findings(call)
        self._refuse(problems, "which is unchanged")
        is_new = all(each.wants_all for each in asked)
        uses = [(v, None if is_new else self.want[k].dtype) for k, v in found.views.items()]
        uses += [(view, None) for key, view in found.unused.items() if is_within(key, self.scopes)]
        self.warnings = [] if is_new else found.warnings(self.stored.tensors, self.want)
        self.stored = with_recipes(self.stored, found.recipes, uses)
        for key, view in self._views.items():
            for source in view.sources if not is_within(key, self.scopes) else ():
                check_cast(
                    key, named_dtype(self.stored.tensors[source].dtype), self.want[key].dtype
                )

    def _describe(self, call: Call) -> list[_Asked]:
        binding, (rules, strict, cap, _) = self.binding, self.options
        terms = {"rules": str(list(rules)), "strict": str(strict), "max_buffer_bytes": str(cap)}
        own = _Asked(
            binding.scopes,
            [key for key in binding.whole if not binding.is_own(key)],
            [key for key, _, _ in binding.optimizers if not binding.is_own(key)],
            self._wants_all,
            any(module.hooked for module in binding.modules),
            self._translator.translation,
            len(self._translator.computations),
        )
        with call.refusing():
            shared, self.want = self._split(call, self._local)
        want, votes = describe_by_parts(call, shared, terms, own, _Asked)
        self.want = want.tensors | self.want
        for each, _ in votes:
            self.translation.add(each.translation)
        return [vote.value for vote in votes]

    def _split(self, call: Call, local: LocalState) -> tuple[LocalState, dict[str, GlobalTensor]]:
        """What the other ranks hear of, and the tensors within `PerRank`, of which they don't."""
        own = {key: leaf for key, leaf in local.leaves.items() if self.binding.is_own(key)}
        if not own:
            return local, {}
        rest = {key: leaf for key, leaf in local.leaves.items() if key not in own}
        return LocalState(rest, TARGET), describe_alone(call, LocalState(own, TARGET))

    def _match_tensors(self, optimizers: set[str]) -> Match:
        """Matches all but the state of `optimizers`, which goes by their parameters' names."""
        binding, want = self.binding, self.want
        optimizers = optimizers | {key for key, _, _ in binding.optimizers}
        shapes = {k: s for k, s in self.stored.shapes.items() if not is_within(k, optimizers)}

        def edit(views: dict[str, View]) -> dict[str, View]:
            views = self.translation.apply(views, want)
            for key in binding.scalars:  # PyTorch before 0.4 had none, and saved one element
                if key in views and views[key].shape == (1,):
                    views[key] = views[key].squeezed(0)
            return views

        found = match(shapes, want, self.options.rules, edit=edit)
        self._views = {key: found.views[key] for key in found.chosen.values()}
        binding.unfilled = {key for key in binding.leaves if want[key].owner not in found.chosen}
        taken = {s for view in found.views.values() for s in real_sources(view, found.recipes)}
        self._extras = {
            key: View.of(key, shapes[key])
            for key in binding.extras
            if key not in taken and key in shapes
        }
        return found

    def _everything(self) -> Match:
        """Asks for the whole checkpoint, as new tensors."""
        found = match(self.stored.shapes, None, self.options.rules)
        if self.options.rules:
            self._extras = self._renamed = found.views
        else:
            self.binding.want_whole(self._saved)
            self._extras = {key: found.views[key] for key in self.binding.extras}
        return found

    def _choose_scopes(self) -> list[str]:
        modules = (module for module in self.binding.modules if module.hooked)
        return [
            s for m in modules for s in m.choose_scopes(self.found, self._harmless, self.stored)
        ]

    def _compare_findings(self, call: Call) -> list[str]:
        """Adds the optimizers' tensors to the targets, and what any rank lacks to `missing`.

        It returns the problems of all ranks. Collective.
        """
        binding, tensors, found = self.binding, self.stored.tensors, self.found
        former = {
            key: None
            if is_computed(view) or view != View.of(source, tensors[source].shape)
            else source
            for key, view in (found.views.items() if self.options.rules else ())
            for source in view.sources[:1]
        }
        added: dict[str, GlobalTensor] = {}

        def find() -> tuple[LocalState, _Findings]:
            leaves: dict[str, Leaf] = {}
            missing = [key for key in found.missing if not is_within(key, self.scopes)]
            lacking = {key: found.hint(key) if i < 20 else "" for i, key in enumerate(missing)}
            misfits = {k: v for k, v in found.misfits.items() if not is_within(k, self.scopes)}
            problems = Match(misfits=misfits, failures=found.failures).problems
            lacking, unclaimed = lacking | binding.missing, dict[str, list[str]]()
            for key, optimizer, saved in binding.optimizers:
                each = Restoration(optimizer, key, saved, tensors, binding.named, former)
                self._restorations.append(each)
                leaves |= {k: Leaf(tensors[k].path, tensor) for k, tensor in each.targets.items()}
                lacking |= each.missing
                problems += each.problems
                unclaimed |= (
                    {key: each.unclaimed} if each.unclaimed or not binding.is_own(key) else {}
                )
            if leaves:
                self._local = LocalState(binding.leaves | leaves, TARGET)
            shared, own = self._split(call, LocalState(leaves))
            added.update(own)
            return shared, _Findings(binding.with_blocked(lacking), problems, unclaimed)

        with call.refusing():
            of_optimizers, findings = find()
        described, answers = describe_by_parts(call, of_optimizers, {}, findings, _Findings)
        added |= described.tensors
        self.want |= added
        self._views |= {key: View.of(key, tensor.shape) for key, tensor in added.items()}
        unclaimed: dict[str, list[str]] = {}
        for each, _ in answers:
            self.missing |= each.missing
            for key, names in each.unclaimed.items():  # another rank may have that parameter
                unclaimed[key] = list(filter(set(names).__contains__, unclaimed.get(key, names)))
        self.unexpected += [name for names in unclaimed.values() for name in names]
        return list(dict.fromkeys(problem for each, _ in answers for problem in each.problems))

    def _refuse(self, problems: list[str], outcome: str) -> None:
        missing, extra = self.missing, [key for key in self.unexpected if key not in self._harmless]
        if self.options.may_lack and len(missing) < len(self.found.views):
            missing = {}
        if self.options.strict:
            problems += [f"{name_key(key)} is missing{hint}" for key, hint in missing.items()][:12]
            problems += [f"... and {len(missing) - 12} more are missing"] * (len(missing) > 12)
            problems += [f"{name_key(key)} is unexpected" for key in extra]
        if problems:
            headline = f"{self.stored.location} does not fit the target, {outcome}"
            if self.options.strict and (missing or extra):
                headline += ". Map names with rules=, or pass strict=False"
            raise MismatchError(list_problems(f"{headline}:", self.found.notes() + problems, 40))

    def allocate(self) -> None:
        """Makes the tensors that don't exist yet, and lists all that this rank fills."""
        local, modules = self._local, [each for each in self.binding.modules if each.scopes]
        hooked = {key: tensor for module in modules for key, tensor in module.below_hooks().items()}
        keys = [key for key in self._views if key in local.tensors and key not in hooked]
        computed = [key for each in self._translator.computations for key in each.outputs]
        computed = [key for key in computed if key in local.tensors]
        self._make_extras()
        if meta.allocate(local, [*keys, *computed]):
            local = LocalState(local.leaves, TARGET)
        if self._blanks.allocate(local, hooked):
            local = LocalState(local.leaves, TARGET)
        rank = self._rank
        self.own |= {
            key: Want(self._views[key], local.shards[key], _gets_zeros(self.want[key], rank))
            for key in keys
        }
        for module in modules:
            for key, (view, tensor) in module.stage(
                self.found, self.binding.whole, self.stored
            ).items():
                is_blank = key in self.found.views and _gets_zeros(self.want[key], rank)
                self.own[f"\0hooked {key}"] = Want(view, as_local(tensor, key).shards, is_blank)
                if tensor is hooked.get(key):
                    keys.append(key)
        local.mark_written([*keys, *computed])
        self._local = local

    def _make_extras(self) -> None:
        made: dict[Any, torch.Tensor] = {}
        room = sum(file.size for file in self.stored.files.values()) + _MAX_REPEATS
        for key, view in self._extras.items():
            alike = view.shape, view.origin(self.stored.tensors)
            if alike not in made:
                dtype = stored_dtype(self.stored, key, view)
                if (room := room - torch.Size(view.shape).numel() * dtype.itemsize) < 0:
                    raise InvalidValueError(
                        f"{name_key(key)} in {self.stored.location} repeats the same bytes too "
                        "often; load it into a tensor of your own"
                    )
                made[alike] = memory.empty(view.shape, dtype, devices.CPU)
                self.own[f"\0{key}"] = Want(view, as_local(made[alike], key).shards)
            self.binding.extras[key] = made[alike]

    def fill(self, call: Call, filler: Filler) -> None:
        """Collective."""
        targets = {
            key: Target(view, self.want[key].sharding, self.want[key].dtype)
            for key, view in self._views.items()
            if not (self.binding.is_own(key) or is_within(key, self.scopes))
        }
        filler.fill(targets, self.own)
        own = self._translator.computations
        for computation in [*own, *[None] * (self._computations - len(own))]:
            inputs = filler.whole(computation.inputs if computation else {})
            with call.attempt(), torch.no_grad():
                for key, whole in computation.run(inputs).items() if computation else ():
                    for box, view in (
                        self._local.shards[key].boxes() if key in self._local.shards else ()
                    ):
                        view.copy_(whole[box.slices])
                    for module in self.binding.modules:
                        if is_within(key, module.scopes):
                            module.staged[key] = self._local.leaves[key].value.detach().clone()

    def finish(self) -> dict[Any, Any]:
        for restoration in self._restorations:
            restoration.finish()
        tensors = {key: self.binding.extras.pop(key) for key in self._renamed or ()}
        with suppress(InvalidValueError):  # hooks may write to such buffers, or replace them
            hooked = [each.module for each in self.binding.modules if each.scopes]
            meta.initialise_rest(hooked, self._local, ())
        items = self.binding.finish() | tensors
        optional = [
            self._local.leaves[k].value for k in self._optional() if k in self._local.leaves
        ]
        meta.initialise_rest([each.module for each in self.binding.modules], self._local, optional)
        self._translator.finish()
        return items

    def _optional(self) -> Collection[str]:
        """Tensors that a transformers model makes by itself, where its file lacks them."""
        return [
            key for key in self.translation.excused if key.startswith((*self.translation.models,))
        ]

    def hear_the_hooks(self, call: Call) -> None:
        """Adds what `load_state_dict` calls found missing or unexpected. Collective."""
        own = [module.verdict for module in self.binding.modules if module.scopes]
        own.append(Verdict(self._blanks.unset(self.found.views), [], []))
        verdicts = [each for said, _ in call.gather(own, list[Verdict]) for each in said]
        taken, excused = {k for each in verdicts for k in each.taken}, set(self.translation.excused)
        left = list(
            dict.fromkeys(key for each in verdicts for key in each.left if key not in taken)
        )
        for key in (key for each in verdicts for key in each.missing if key not in excused):
            self.missing[key] = self.found.hint(key) if len(self.missing) < 20 else ""
        self._blanks.put_back(key for each in verdicts for key in each.missing)
        self.unexpected += left
        self._refuse([], "which is loaded as far as it does, since only its hooks could tell")


def _gets_zeros(tensor: GlobalTensor, rank: int) -> bool:
    sharding = tensor.sharding
    return sharding.is_partial and not partition(sharding, tensor.shape).holds_values(rank)
