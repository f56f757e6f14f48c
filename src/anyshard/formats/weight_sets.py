"""Tells the sets of weights in a folder apart, so that no reader picks one of them in silence."""

from __future__ import annotations

import os
import re
from collections.abc import Collection

from anyshard.errors import CheckpointError
from anyshard.formats import manifest
from anyshard.formats.archive import LEGACY_MAGIC, ZIP_MAGIC
from anyshard.formats.pytorch import DCP_METADATA
from anyshard.formats.storage import open_file
from anyshard.formats.stored import UnreadableError


def _spellings(stem: str, pickled_stem: str) -> tuple[str, ...]:
    files = f"{stem}.safetensors", f"{pickled_stem}.bin"
    return tuple(name for file in files for name in (file, f"{file}.index.json"))


# For each kind, the files that stand for it. The first that a folder has is read, as by its own
# library: a hub model often has the same weights in both formats.
_KINDS = {
    "an anyshard checkpoint": (manifest.NAME,),
    "a DCP checkpoint": (DCP_METADATA,),
    "a transformers model": _spellings("model", "pytorch_model"),
    "a PEFT adapter": _spellings("adapter_model", "adapter_model"),
    "a diffusers model": _spellings("diffusion_pytorch_model", "diffusion_pytorch_model"),
}


def _sets(names: Collection[str]) -> dict[str, str]:
    """For each kind that a folder with these files has, the file that stands for it."""
    has_dcp_data = any(name.endswith(".distcp") for name in names)
    found = {}
    for kind, files in _KINDS.items():
        present = [file for file in files if file in names]
        if present and (present != [DCP_METADATA] or has_dcp_data):
            found[kind] = present[0]
    return found


def main_file(folder: str, names: Collection[str]) -> str | None:
    """The file that stands for a folder's weights, if they have a usual name.

    Variants, such as `model.ema.safetensors`, don't count. It raises if there are several kinds.
    """
    files = list(_sets(names).values())
    if len(files) > 1:
        files = [file for file in files if may_be_weights(folder, file)] or files
    if len(files) > 1:
        raise several_sets(folder, files)
    return files[0] if files else None


def may_be_weights(folder: str, name: str) -> bool:
    """False for a file that has the name of weights, and begins as none do."""
    if not name.endswith((".safetensors", ".bin")):
        return True
    with open_file(os.path.join(folder, name)) as file:
        lead = bytes(file.read(0, min(file.about.size, 32)))
    return lead[8:9] == b"{" or lead.startswith(ZIP_MAGIC) or LEGACY_MAGIC in lead


def several_sets(folder: str, files: list[str]) -> UnreadableError:
    return UnreadableError(
        f"{folder} has more than one set of weights: {', '.join(files[:8])}. Name the one to read, "
        f"as in {os.path.join(folder, files[0])}"
    )


def pipeline_error(place: str, index: bytes) -> UnreadableError:
    """For the root of a diffusers pipeline. `index` is its model_index.json."""
    names = re.findall(r'"(\w+)"\s*:\s*\[\s*"', index.decode(errors="replace"))
    models = [name for name in names if not re.search("scheduler|tokenizer|extractor", name)]
    return UnreadableError(
        f"{place} is a diffusers pipeline, which has several models: {', '.join(models[:20])}. "
        f"Name one of them, as in {os.path.join(place, next(iter(models), 'unet'))}"
    )


def require_no_other_kind(folder: str, names: Collection[str], index: str) -> None:
    """Raises if the weights that `index` lists would be a further kind in the folder."""
    present = _sets(names)
    if any(index in _KINDS[kind] for kind in present):
        return
    for kind, file in present.items():
        if may_be_weights(folder, file):
            raise CheckpointError(
                f"{folder} holds {kind} ({file}), which readers could take for what is written "
                "now. Write to another folder, or delete that first. The folder is unchanged"
            )
