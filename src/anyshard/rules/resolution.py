"""Applies rules to a set of names and shapes, and compares the result with what is wanted."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from anyshard.errors import InvalidValueError
from anyshard.geometry.box import Shape
from anyshard.rules import scales
from anyshard.rules.computing import Quantize
from anyshard.rules.kinds import Ignore, Rule, Transpose
from anyshard.rules.patterns import pattern
from anyshard.rules.transforms import Scope, Transform, is_scales
from anyshard.rules.views import View

Edit = Callable[[dict[str, View]], dict[str, View]]

# Rules that each double the tensors, or a tensor's parts, would never end. Real ones make few.
_MOST_PARTS_EACH = 128
_SPARE_PARTS = 4096


@dataclass
class Resolution:
    """The source of each target, and the keys that are missing, unused or of the wrong shape."""

    views: dict[str, View] = field(default_factory=dict)  # the targets that are wholly covered
    missing: list[str] = field(default_factory=list)  # targets with no source, and not ignored
    unused: dict[str, View] = field(default_factory=dict)  # what the rules left that nobody wants
    misfits: dict[str, tuple[View, Shape]] = field(default_factory=dict)  # with the shape wanted
    failures: list[str] = field(default_factory=list)  # rules that cannot apply
    idle: list[Rule] = field(default_factory=list)  # rules that matched nothing
    transforms: dict[str, Transform] = field(default_factory=dict)  # each after those that it needs

    @property
    def problems(self) -> list[str]:
        return self.failures + [
            f"{repr(key) if key else 'the tensor'} has shape {view.shape} in the source, but "
            f"{shape} in the target"
            for key, (view, shape) in self.misfits.items()
        ]

    @property
    def unexpected(self) -> list[str]:
        return list(self.unused)

    def hint(self, key: str) -> str:
        """For a message about a missing key: the unexpected key that it nearly is, if any."""
        return near_miss(key, self.unused)


def near_miss(key: str, others: Collection[str]) -> str:
    """A hint such as " (is it 'bias'?)", naming those of `others` that are most like `key`."""
    near = [other for other in others if other.endswith(f".{key}") or key.endswith(f".{other}")]
    parent = key.rpartition(".")[0]
    siblings = [other for other in others if parent and other.rpartition(".")[0] == parent]
    near = near[:1] or (siblings if len(siblings) <= 4 else [])
    near = near or difflib.get_close_matches(key, list(others)[:2000], 1)
    return f" (is it {' or '.join(map(repr, near))}?)" if near else ""


def resolve(
    rules: Sequence[Rule],
    sources: Mapping[str, Shape],
    targets: Mapping[str, Shape] | None = None,
    names: Mapping[str, str] | None = None,
    edit: Edit | None = None,
) -> Resolution:
    """Says which boxes of `sources` make each target. With no `targets`, all is wanted.

    `names` gives some sources other names to be matched by. Views still refer to their keys.
    `edit` may change what the rules leave.
    """
    result = Resolution()
    views = {key: View.of(key, tuple(shape)) for key, shape in sources.items()}
    if names:
        views = {names.get(key, key): view for key, view in views.items()}
    scope = Scope(sources, targets, result.transforms)
    for rule in rules:
        views = _apply(rule, views, scope, result)
    if rules and not result.failures:
        result.failures += scales.problems(views, sources, result.transforms)
    if edit is not None:
        views = edit(views)
    if targets is None:
        result.views = views
        return result
    ignored = [pattern(rule.source) for rule in rules if isinstance(rule, Ignore)]
    for key, shape in targets.items():
        if key not in views:
            if all(each.match(key) is None for each in ignored):
                result.missing.append(key)
        elif views[key].shape == tuple(shape):
            result.views[key] = views[key]
        elif _is_scales(views[key], result) and (fitted := views[key].refitted(tuple(shape))):
            result.views[key] = fitted
        else:
            result.misfits[key] = views[key], tuple(shape)
    result.idle = [rule for rule in result.idle if not _ignores_any(rule, targets)]
    result.unused = {key: view for key, view in views.items() if key not in targets}
    return result


def _is_scales(view: View, result: Resolution) -> bool:
    """Whether a view is of new scales, whose target may have more or fewer dims of size 1."""
    transforms = filter(None, map(result.transforms.get, view.sources))
    padded = (transform.inputs[0] for transform in transforms if transform.kind == "constant")
    return any(is_scales(key) for each in (view, *padded) for key in each.sources)


def _ignores_any(rule: Rule, keys: Collection[str]) -> bool:
    return isinstance(rule, Ignore) and any(pattern(rule.source).match(k) is not None for k in keys)


def _apply(rule: Rule, views: dict[str, View], scope: Scope, result: Resolution) -> dict[str, View]:
    groups = rule.groups(views)
    if not groups:
        result.idle.append(rule)
        if isinstance(rule, Transpose | Quantize):
            result.failures.append(f"{rule} matches no name that the rules before it leave")
    group_of = {key: group for group in groups for key in group}
    after: dict[str, View] = {}
    done: set[int] = set()
    parts = 0
    for key, view in views.items():
        made = [(key, view)]
        if (group := group_of.get(key)) is not None:
            if id(group) in done:
                continue
            done.add(id(group))
            try:
                made = list(rule.make(group, views, scope))
            except InvalidValueError as error:
                result.failures.append(f"{rule} cannot apply to {key[:200]!r}: {error}")
                continue
        for name, new in made:
            if after.setdefault(name, new) is not new:
                result.failures.append(f"{rule} gives a second tensor the name {name!r}")
            parts += len(new.box_maps) or 1
        limit = _MOST_PARTS_EACH * len(scope.sources) + 4 * scope.unstacked + _SPARE_PARTS
        if parts > limit:
            result.failures.append(
                f"by {rule}, the rules cut or repeat the tensors into more than {limit} parts; "
                "see that no rule applies again to what an earlier one has made"
            )
            return {}
    return after
