"""`export`: a folder that Hugging Face's `from_pretrained` opens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from anyshard.checkpoint import hidden_scales
from anyshard.checkpoint.contents import StateToSave
from anyshard.checkpoint.output_tensors import checked_dtype, output_items, with_dtype
from anyshard.checkpoint.read import common_dtype
from anyshard.checkpoint.save import refuse_in_signal_handler
from anyshard.checkpoint.shared_transaction import shared_transaction
from anyshard.comm.call import Call
from anyshard.comm.world import as_group
from anyshard.errors import MismatchError, list_problems
from anyshard.formats import huggingface, safetensors
from anyshard.formats.safetensors import Item
from anyshard.formats.storage import Location, as_place
from anyshard.integrations.huggingface.conversions import Converted
from anyshard.integrations.huggingface.export_folders import ExportFolder, exports
from anyshard.integrations.huggingface.export_stream import ExportFile, ExportStream
from anyshard.move.dtypes import named_dtype
from anyshard.planner.schedule import DEFAULT_BUFFER_BYTES, check_cap
from anyshard.progress import Progress, checked, reporting
from anyshard.rules import Ignore, Rule, Rules, View, as_rules, resolve
from anyshard.rules.transforms import is_quantised
from anyshard.runtime import collector
from anyshard.runtime.profiling import profiled
from anyshard.state.describe import GlobalTensor


class _ExportOptions(NamedTuple):
    dtype: str | None
    max_shard_size: int
    rules: tuple[Rule, ...]
    max_buffer_bytes: int

    @property
    def is_by_hand(self) -> bool:
        """Whether the rules say what the keys are to be."""
        return not all(isinstance(rule, Ignore) for rule in self.rules)


@collector.paused()
@profiled("export")
def export(
    model: Any,
    path: Location,
    *,
    dtype: torch.dtype | None = None,
    max_shard_size: int | str = "5GB",
    rules: Rules = None,
    config: Any = None,
    merge: bool = False,
    group: Any = None,
    max_buffer_bytes: int = DEFAULT_BUFFER_BYTES,
    progress: Progress = False,
) -> None:
    """Writes a module or a dict of tensors as a Hugging Face folder, however it is sharded.

    A model of transformers or diffusers gets the keys and configuration files of its
    `save_pretrained`. A PEFT model gives its adapters, or with `merge=True` the base model with
    them merged in.

    Floating-point tensors are cast to `dtype`, except quantised weights and their scales, and those
    that transformers keeps in float32. `rules` map the model's names and shapes to the folder's, in
    place of transformers' own. `config` is a transformers configuration or a dict for config.json;
    by default it is the model's own. `path` and `progress` are as for `save`.

    Collective over `group`: the whole job by default, a mesh, a process group, or `LOCAL`.
    """
    ranks = as_group(group)
    refuse_in_signal_handler(ranks, "export")
    with ranks.refusing("export"):
        limit, place = huggingface.parse_size(max_shard_size), as_place(path)
        options = _ExportOptions(
            checked_dtype(dtype), limit, as_rules(rules), check_cap(max_buffer_bytes)
        )
        progress = checked(progress)

    def prepare() -> list[tuple[ExportFolder, StateToSave]]:
        folders = exports(model, place, config, options.is_by_hand, merge)
        prepared = [(folder, StateToSave(folder.state, ranks)) for folder in folders]
        for _, walked in prepared:
            hidden_scales.refuse_export(walked.local.leaves, options.rules)
        return prepared

    for folder, walked in (prepared := ranks.step("export", prepare)):
        ranks.run("export", partial(_export, folder, walked, options, len(prepared), progress))


@torch.no_grad()
def _export(
    folder: ExportFolder,
    walked: StateToSave,
    options: _ExportOptions,
    count: int,
    progress: Progress,
    call: Call,
) -> None:
    terms = {"path": folder.place, "folders": count, **options._asdict()}
    entries = walked.agree(call, {name: ascii(term) for name, term in terms.items()}).tensors
    is_adapter = folder.single == huggingface.ADAPTER
    answers = call.gather(folder.left_out(entries), list[str])
    left_out = {key for keys, _ in answers for key in keys}
    kept = {key: entry for key, entry in entries.items() if key not in left_out}
    float32 = _float32_keys(call, folder, kept, options)
    views, items, transforms = output_items(kept, options.rules, options.dtype, float32=float32)
    if any(is_quantised(view, transforms) for view in views.values()):
        call.step(folder.require_quantised_config)
    converted = None if options.is_by_hand else _converted(call, folder, views, items)
    if converted is not None:
        dtypes = {key: item.dtype for item in items for key in views[item.name].sources}
        made = {key: view.sources for key, view in converted.views.items()}
        for computation in converted.computations:
            sources = [key for view, _ in computation.inputs.values() for key in view.sources]
            made |= dict.fromkeys(computation.outputs, sources)
        items = [
            Item(key, common_dtype(key, {dtypes[source] for source in made[key]}), shape)
            for key, shape in converted.shapes.items()
        ]
    files = huggingface.shards(
        items, 1 << 62 if is_adapter else options.max_shard_size, folder.single
    )
    marks = safetensors.AS_IN_MEMORY if converted is None and not options.is_by_hand else {}
    headers = {
        name: safetensors.header_of(held, {} if is_adapter else marks)
        for name, held in files.items()
    }
    stream = ExportStream(
        call,
        walked.local,
        entries,
        converted or Converted(views),
        transforms,
        options.max_buffer_bytes,
    )
    with shared_transaction(call, folder.place, huggingface.index_name(folder.single)) as (
        site,
        finish,
    ):
        total = sum(item.nbytes for item in items)
        with reporting(progress, f"exporting {folder.place}", total, not call.index) as advance:
            stream.write(
                [ExportFile(site.model_file(n), headers[n], files[n]) for n in files], advance
            )
        extras = with_dtype(folder.extras, items, options.dtype)
        finish(lambda transaction: huggingface.commit(transaction, files, extras, folder.single))


def _float32_keys(
    call: Call, folder: ExportFolder, tensors: Mapping[str, GlobalTensor], options: _ExportOptions
) -> set[str]:
    """The keys, before and after the rules, that any rank's model keeps in float32. Collective."""
    if options.dtype is None:
        return set()
    dtype, shapes = named_dtype(options.dtype), {key: t.shape for key, t in tensors.items()}
    keys = [*{**shapes, **resolve(options.rules, shapes).views}]
    answers = call.step(lambda: folder.float32_keys(keys, dtype), list[str])
    return {key for some, _ in answers for key in some}


def _converted(
    call: Call, folder: ExportFolder, views: Mapping[str, View], items: Sequence[Item]
) -> Converted | None:
    """The tensors as `save_pretrained` would have them, if any rank has a model. Collective."""
    own: list[Converted] = []

    def convert() -> tuple[dict[str, View], int] | None:
        if folder.model is None:
            return None
        own.append(folder.converted(views, {item.name: named_dtype(item.dtype) for item in items}))
        if own[0].problems:
            raise MismatchError(list_problems("the model cannot be converted:", own[0].problems))
        return own[0].views, len(own[0].computations)

    answers = [answer.value for answer in call.step(convert, tuple[dict[str, View], int] | None)]
    if not (found := [answer for answer in answers if answer is not None]):
        return None
    if len(found) > 1 or (found[0][1] and len(answers) > 1):
        raise MismatchError(
            "the ranks' models would convert their weights differently; pass the same kind of "
            "model on all, or give the keys with rules="
        )
    return own[0] if own else Converted(found[0][0])
