"""Maps a checkpoint's tensors to a transformers or PEFT model's, as `from_pretrained` does."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from anyshard.checkpoint.computed import with_transforms
from anyshard.checkpoint.loading.key_mapping import KeyMapping, Translation
from anyshard.checkpoint.loading.module_hooks import ModuleLoader
from anyshard.checkpoint.source import Source
from anyshard.comm.call import Call
from anyshard.formats import huggingface
from anyshard.geometry.box import Shape
from anyshard.integrations.huggingface import adapters, ties, transformers_private
from anyshard.integrations.huggingface.conversions import Converted, Input
from anyshard.move.dtypes import named_dtype
from anyshard.rules import Rule, View, resolve
from anyshard.rules.transforms import is_computed, real_sources
from anyshard.runtime import module_private
from anyshard.state import casts, diffusers_private, peft_models
from anyshard.state.describe import GlobalTensor

log = logging.getLogger("anyshard")


class _Attempt(NamedTuple):
    """One way to read the sources' keys."""

    converted: Converted  # by the keys of the targets
    used: list[str]
    left_over: dict[str, tuple[str, str]]  # for each unused source: its own key, and the model's
    transforms: list[Any]
    filled: int


class HubKeyMapping(KeyMapping):
    """Maps keys for the transformers and PEFT models among a load's modules."""

    upgrade_hook_packages = (*KeyMapping.upgrade_hook_packages, "transformers.")

    def __init__(
        self,
        source: Source,
        rules: Sequence[Rule],
        loads: Sequence[ModuleLoader],
        keys: Collection[str],
    ) -> None:
        super().__init__(source, rules, loads, keys)
        self._modules = loads
        self._stored, self._rules, self._settings = source.stored, tuple(rules), source.companions
        self._keys = keys
        self._loaded: list[tuple[Any, list[Any]]] = []  # each model, and what converted its weights
        models = [list(transformers_private.models_in(load.module)) for load in loads]
        is_one_model = self._stored.is_published and huggingface.CONFIG in self._settings
        self._may_lack_prefix = is_one_model and sum(map(len, models)) == 1 and not rules
        for load, within in zip(loads, models, strict=True):
            if within or peft_models.is_peft(load.module):
                self._add(load, within)
            if not rules and diffusers_private.has_models(load.module):
                self._add_old_names(load)

    def _add_old_names(self, load: ModuleLoader) -> None:
        for path, old, new in diffusers_private.renamed_tensors(load.module):
            prefix = load.prefix + load.state.bare_prefix(f"{path}.")
            source, key = prefix + old, prefix + new
            if source in self._stored.tensors and key not in self._stored.tensors:
                view = View.of(source, self._stored.tensors[source].shape)
                self.translation.add(Translation({key: view}, [source]))

    def _add(self, load: ModuleLoader, models: list[tuple[str, Any]]) -> None:
        shapes = {load.key(name): tuple(t.value.shape) for name, t in load.state.tensors().items()}
        views = resolve(self._rules, self._stored.shapes, shapes)
        self._stored = with_transforms(self._stored, views.transforms, ())
        sources = (
            views.views | {key: view for key, (view, _) in views.misfits.items()} | views.unused
        )
        if not self._stored.is_published and not views.missing:
            return
        if peft_models.is_peft(load.module) and adapters.is_saved_adapter(self._stored, load):
            names, base = adapters.saved_names(load, sources, self._settings)
            views_of = {target: sources[source] for source, target in names.items()}
            self.translation.add(Translation(views_of, list(names), excused=base))
            return
        is_base = self._stored.is_published and not any(".base_layer." in key for key in sources)
        if is_base and peft_models.is_peft(load.module):
            adapters.check_base_load(load.module)
        for name, model in models:
            prefix = load.prefix + load.state.bare_prefix(name)
            within = {key: shape for key, shape in shapes.items() if key.startswith(prefix)}
            self._translate(model, prefix, within, sources)

    def _translate(
        self, model: Any, prefix: str, shapes: dict[str, Shape], sources: dict[str, View]
    ) -> None:
        bare, best = module_private.bare_copy(model), None
        for base, transforms in self._readings(bare, prefix):
            attempt = self._attempt(bare, prefix, shapes, sources, base, transforms)
            if best is None or attempt.filled > best.filled:
                best = attempt
            if best.filled == len(shapes):
                break
        assert best is not None
        stale, optional = (
            transformers_private.stale_keys(bare),
            transformers_private.optional_keys(bare),
        )
        found = Translation(problems=best.converted.problems)
        found.views = {k: v for k, v in best.converted.views.items() if sources.get(k) != v}
        found.dropped = [key for key in best.used if sources[key] != best.converted.views.get(key)]
        is_harmless = self._harmless(bare, prefix, shapes, best)
        for source, (own, key) in best.left_over.items():
            if stale.search(key) or stale.search(own):
                found.dropped.append(source)
            else:
                found.left_over[source] = prefix + key
                if is_harmless(key):
                    found.harmless.append(prefix + key)
        found.excused = [key for key in shapes if optional.search(key.removeprefix(prefix))]
        for computation in best.converted.computations:
            self.computations.append(computation)
            for key, (shape, _) in computation.outputs.items():
                found.excused.append(key)
                if shapes.get(key, shape) != shape:
                    found.problems.append(f"{key!r} would have shape {shape}, not {shapes[key]}")
        if self._stored.is_published:
            found.models = [prefix]
            self._loaded.append((model, best.transforms))
        self.translation.add(found)

    def _readings(self, model: Any, prefix: str) -> Iterator[tuple[str, list[Any]]]:
        """Where the model's keys may begin, and how they may be converted, the likeliest first."""
        if not self._stored.is_published:
            yield from ((prefix, []), (prefix, transformers_private.load_transforms(model)))
            return
        steps = prefix.split(".")[:-1]
        for depth in range(len(steps), -1 if self._may_lack_prefix else len(steps) - 1, -1):
            yield (
                "".join(f"{step}." for step in steps[:depth]),
                transformers_private.load_transforms(model),
            )

    def _attempt(
        self,
        model: Any,
        prefix: str,
        shapes: Mapping[str, Shape],
        sources: Mapping[str, View],
        base: str,
        transforms: list[Any],
    ) -> _Attempt:
        targets = {peft_models.without_tuner(key.removeprefix(prefix)): key for key in shapes}
        targets |= {key.removeprefix(prefix): key for key in shapes}
        converted, used, left_over = Converted(), [], {}
        groups: dict[str, tuple[Any, list[Input]]] = {}
        free = (k for k in sources if k.startswith(base) and (k in shapes or k not in self._keys))
        for source in transformers_private.in_order(free):
            own, view = source.removeprefix(base), sources[source]
            key, converter, pattern = transformers_private.converter_of(
                transformers_private.renamed(own, transforms), transforms
            )
            key = _with_base_model(key, model.base_model_prefix, targets)
            if own in targets and (key not in targets or self._is_by_hand(source, view)):
                key, converter = own, None
            if key not in targets:
                left_over[source] = own, key
                continue
            used.append(source)
            if converter is None:
                converted.views.setdefault(targets[key], view)
            else:
                stored = [self._stored.tensors[name].dtype for name in view.sources] or ["float32"]
                entry = Input(source, pattern, view, named_dtype(stored[0]))
                groups.setdefault(key, (converter, []))[1].append(entry)
        for first, (converter, inputs) in groups.items():
            converted.add(
                model, converter, first, inputs, lambda key: targets.get(key, prefix + key)
            )
        known = {key: sources[source] for source, (_, key) in left_over.items()}
        known |= {key: converted.views[to] for key, to in targets.items() if to in converted.views}
        if self._stored.is_published:
            for key, twin in _twins(model, targets):
                if key in targets and twin in known:
                    converted.views.setdefault(targets[key], known[twin])
        filled = sum(shapes.get(key) == shape for key, shape in converted.shapes.items())
        return _Attempt(converted, used, left_over, transforms, filled)

    def _is_by_hand(self, key: str, view: View) -> bool:
        """Whether rules have done more to a tensor than add or take off a prefix."""
        if not self._rules or not view.sources:
            return False
        source = next(real_sources(view, self._stored.transforms), "")
        if is_computed(view):  # only the name counts, since quantising rearranges nothing
            return not (key.startswith(source) or key.endswith(source) or source.endswith(key))
        is_whole = view == View.of(source, self._stored.tensors[source].shape)
        return not is_whole or not (key.endswith(source) or source.endswith(key))

    def _harmless(
        self, model: Any, prefix: str, shapes: Collection[str], attempt: _Attempt
    ) -> Callable[[str], bool]:
        """Says which unused tensors are another task's head, or the like.

        A further layer or part of one, a bias that the model was built without, or the scales of
        quantised weights mean that the model would not be the one that was saved.
        """
        views = attempt.converted.views
        kinds = {_kind(key.removeprefix(prefix)) for key in shapes} if attempt.left_over else set()
        blocks = {kind.partition("#")[0] for kind in kinds if "#" in kind}
        dtypes = {self._stored.tensors[name].dtype for v in views.values() for name in v.sources}
        is_quantised = any(re.match(r"float[48]|u?int8", dtype) for dtype in dtypes)
        stored = {key: tensor.dtype for key, tensor in self._stored.tensors.items()}
        packed = casts.quantised(stored)
        filled = attempt.converted.shapes
        unfilled = {key.removeprefix(prefix) for key in shapes if key not in filled}
        is_quantised = is_quantised or bool(unfilled and packed & attempt.left_over.keys())
        base = f"{model.base_model_prefix}."

        def is_harmless(key: str) -> bool:
            if is_quantised or not self._stored.is_published:
                return False
            for each in (key, base + key, key.removeprefix(base)):
                is_in_block = each.endswith(".weight") and _kind(each).partition("#")[0] in blocks
                if _kind(each) in kinds or is_in_block or _is_switched_off(model, each):
                    return False
                if f"{each.rpartition('.')[0]}.weight" in unfilled:  # it is that, in another form
                    return False
            return True

        return is_harmless

    def broken_ties(
        self,
        call: Call,
        source: Source,
        targets: Mapping[str, GlobalTensor],
        views: Mapping[str, View],
        translation: Translation,
        cap: int,
    ) -> list[str]:
        return ties.differing(call, source, targets, views, translation.models, cap)

    def untie(self, keys: Sequence[str]) -> None:
        ties.untie(self._modules, keys)

    def finish(self) -> None:
        """Leaves on the models what `from_pretrained` does, such as their generation settings."""
        for model, transforms in self._loaded:
            transformers_private.remember(model, transforms)
            if huggingface.ADAPTER_CONFIG in self._settings:
                log.warning("the adapter beside %s is not applied", self._stored.location)
            if self._settings and _has_default_generation(model):
                try:
                    model.generation_config = transformers_private.generation_settings(
                        model, self._settings
                    )
                except (OSError, ValueError, TypeError, AttributeError) as error:
                    log.warning("the generation settings are left out: %s", error)


def _with_base_model(key: str, base: str, targets: Collection[str]) -> str:
    """Adds or removes the base model's prefix, which a file may have or lack, to fit a target."""
    tries = (key.removeprefix(f"{base}."), f"{base}.{key}") if base else ()
    return next((each for each in tries if each != key and each in targets), key)


def _twins(model: Any, targets: Collection[str]) -> Iterator[tuple[str, str]]:
    """Pairs of keys whose first starts with the values of the second, if the file lacks it."""
    for key, source in transformers_private.declared_ties(
        model
    ).items():  # a pipeline's stage has only one
        yield from ((key, source), (source, key))
    for key in targets:
        if (original := adapters.copied_from(key)) != key:
            yield key, original


def _kind(key: str) -> str:
    """The key with its layer numbers replaced by #."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "#", key)


def _is_switched_off(model: torch.nn.Module, key: str) -> bool:
    parent, _, name = key.rpartition(".")
    try:
        return name in ("weight", "bias") and getattr(model.get_submodule(parent), name) is None
    except AttributeError:
        return False


def _has_default_generation(model: Any) -> bool:
    settings = getattr(model, "generation_config", None)
    return settings is not None and bool(settings == type(settings).from_model_config(model.config))
