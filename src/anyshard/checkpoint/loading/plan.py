"""The values that pass between the steps of a load."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from anyshard.checkpoint.loading.key_mapping import KeyMapping, Translation
from anyshard.checkpoint.loading.matcher import StateMatcher
from anyshard.checkpoint.loading.optimizer_loader import OptimizerLoader
from anyshard.checkpoint.source import Source
from anyshard.errors import MismatchError, list_problems
from anyshard.formats.stored import Stored
from anyshard.rules import Rule, View
from anyshard.state.describe import (
    GlobalTensor,
    LocalState,
)
from anyshard.state.match import Match
from anyshard.state.walk import name_key

_MAX_MISSING_SHOWN = 12


class LoadOptions(NamedTuple):
    rules: tuple[Rule, ...]
    strict: bool
    cap: int  # bytes of buffers
    may_lack: bool = False  # whether a strict load lets a model have parts that the file lacks


@dataclass(frozen=True)
class LoadRequest:
    """What this rank asks for, before it has heard from the others."""

    source: Source
    options: LoadOptions
    matcher: StateMatcher
    local: LocalState  # the tensors of the matcher
    mapping: KeyMapping


@dataclass(frozen=True)
class KeyMismatches:
    """The keys that only one side has. They are the same on every rank."""

    missing: dict[str, str]  # each with a hint for the error message
    unexpected: list[str]


@dataclass(frozen=True)
class LoadPlan:
    """What fills each target of each rank."""

    request: LoadRequest
    stored: Stored  # the checkpoint, with the tensors that the rules compute
    local: LocalState  # this rank's targets, with its optimizers' state
    targets: dict[str, GlobalTensor]  # the targets of all ranks
    views: dict[str, View]  # the source of each target that has one
    new_views: dict[str, View]  # the source of each tensor that this rank allocates and returns
    match: Match
    translation: Translation  # of all ranks
    hook_scopes: set[str]  # the keys of the submodules, on any rank, whose load hooks will run
    optimizers: list[OptimizerLoader]
    computation_rounds: int  # the most computations that any rank has
    mismatches: KeyMismatches
    returns_renamed: bool  # whether the result is the whole checkpoint, under the rules' keys


def check_fit(
    request: LoadRequest,
    found: Match,
    translation: Translation,
    mismatches: KeyMismatches,
    problems: list[str],
    outcome: str,
) -> None:
    """Raises if there are `problems`, or if a strict load has missing or unexpected keys.

    Args:
        outcome: tells the user what has become of the target.
    """
    options, harmless = request.options, set(translation.harmless)
    missing = mismatches.missing
    if options.may_lack and len(missing) < len(found.views):
        missing = {}
    unexpected = [key for key in mismatches.unexpected if key not in harmless]
    headline = f"{request.source.stored.location} does not fit the target, {outcome}"
    lines = list(problems)
    if problems and found.misfits:
        headline += (
            ". Give the target the saved shapes, map them with rules=, or leave such a tensor "
            "out with an Ignore rule"
        )
    if options.strict and (missing or unexpected):
        if not problems:  # which strict=False would not waive
            headline += ". Map names with rules=, or pass strict=False"
        for key, hint in list(missing.items())[:_MAX_MISSING_SHOWN]:
            lines.append(f"{name_key(key)} is missing{hint}")
        if len(missing) > _MAX_MISSING_SHOWN:
            lines.append(f"... and {len(missing) - _MAX_MISSING_SHOWN} more are missing")
        lines += [f"{name_key(key)} is unexpected" for key in unexpected]
    if lines:
        raise MismatchError(list_problems(f"{headline}:", found.notes() + lines, 40))
