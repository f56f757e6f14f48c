"""`inspect`, `verify`, `diff` and `convert`. Only the last two load torch."""

import enum
import json
import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from anyshard import progress
from anyshard.cli import output
from anyshard.cli.output import JsonFlag, human_bytes, print_json, print_table, say
from anyshard.errors import CheckpointError, InvalidValueError, list_problems

if TYPE_CHECKING:
    from anyshard.formats.stored import Stored
    from anyshard.rules import Rule

_ANY = "A checkpoint of any format that load reads: a folder, a file, a URL or a hub id."
_LEAVE_OUT = "To do without these entries, use --entry, or an ignore rule in --rules"
_DTYPES = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32"}
_CASTS = ("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2")

Source = Annotated[str, typer.Argument(help=_ANY, show_default=False)]
Entry = Annotated[
    str | None,
    typer.Option(help="Take only what is under this key, such as model, and drop that prefix."),
]
RulesFile = Annotated[
    str | None, typer.Option(help="A TOML or JSON file of rules for names and shapes.")
]


class Format(enum.StrEnum):
    ANYSHARD = "anyshard"
    HUGGINGFACE = "huggingface"
    HF = "hf"


def _open(location: str, entry: str | None = None) -> "Stored":
    from anyshard.formats.detect import open_checkpoint

    stored = open_checkpoint(location)
    return stored if entry is None else stored.entry(entry)


def _warn(stored: "Stored") -> list[str]:
    """Says what can't be read or checked, and returns that."""
    left_out = [f"{key!r} is left out: {reason}" for key, reason in stored.blocked.items()]
    for line in (lines := [*stored.caveats, *left_out]):
        say(f"warning: {line}", to_errors=True)
    return lines


def _require_readable(stored: "Stored", rules: "Sequence[Rule]", remedy: str) -> None:
    """Raises if an entry can't be read, unless an `Ignore` rule leaves it out."""
    from anyshard.formats.stored import UnreadableError, not_ignored

    if keys := not_ignored(stored.blocked, rules):
        headline = f"not all of {stored.location} can be read. {remedy}:"
        lines = [f"{key!r}: {stored.blocked[key]}" for key in keys]
        raise UnreadableError(list_problems(headline, lines))


def inspect(checkpoint: Source, entry: Entry = None, as_json: JsonFlag = False) -> None:
    """List a checkpoint's tensors and plain values, without reading the tensors."""
    from anyshard.formats import files, tree, values

    stored = _open(checkpoint, entry)
    files.Files(stored).check(stored.files)
    plain, warnings = tree.plain_values(stored), _warn(stored)
    tensors: dict[str, dict[str, Any]] = {
        key: {
            "dtype": tensor.dtype,
            "shape": list(tensor.shape),
            "bytes": tensor.nbytes,
            "boxes": tensor.boxes.count(),
            "tied_to": None if tensor.owner == key else tensor.owner,
        }
        for key, tensor in stored.tensors.items()
    }
    if as_json:
        sizes = {os.path.basename(file): about.size for file, about in stored.files.items()}
        summary = {"path": stored.location, "format": stored.format, "bytes": stored.nbytes}
        listed = {"files": sizes, "tensors": tensors, "values": plain, "warnings": warnings}
        print_json(summary | listed)
        return
    say(f"{stored.location}: {_summary(stored)}")
    if tensors:
        say("")
        print_table(
            ["tensor", "dtype", "shape", "size", "stored"],
            (
                [key, t["dtype"], t["shape"], human_bytes(t["bytes"]), _how_stored(t)]
                for key, t in tensors.items()
            ),
        )
    if plain:
        say("")
        texts = {key: " ".join(repr(values.decode(data)).split()) for key, data in plain.items()}
        rows = ([key, text if len(text) < 80 else f"{text:.76}..."] for key, text in texts.items())
        print_table(["key", "value"], rows)


def _how_stored(tensor: dict[str, Any]) -> str:
    if tensor["tied_to"] is not None:
        return f"tied to {tensor['tied_to']}"
    return f"in {tensor['boxes']} boxes" if tensor["boxes"] > 1 else "whole"


def _summary(stored: "Stored") -> str:
    return (
        f"{stored.format}, {len(stored.tensors)} tensor(s), {human_bytes(stored.nbytes)} in "
        f"{len(stored.files)} file(s)"
    )


def verify(checkpoint: Source, as_json: JsonFlag = False) -> None:
    """Read a whole checkpoint and check it. Exit with 1 if it is damaged."""
    from anyshard.formats import files, hub, storage

    try:
        stored = _open(checkpoint)
    except CheckpointError as error:
        place = None if hub.hub_id(checkpoint) else storage.as_place(checkpoint)
        if place is None or not storage.storage_of(place).kind(place):
            raise
        problems = [files.as_damage(error)]
        report: dict[str, Any] = {"ok": False, "path": checkpoint, "problems": problems}
    else:
        with progress.bar("verifying", stored.nbytes) as advance:
            problems, has_checksums = files.verify(stored, advance)
        if not problems:
            _require_readable(stored, (), "The rest is sound, but these entries were not checked")
        report = {"ok": not problems, "path": stored.location, "problems": problems}
        report |= {"format": stored.format, "bytes": stored.nbytes, "checksums": has_checksums}
        report["warnings"] = _warn(stored)
    if as_json:
        print_json(report)
    elif report["ok"]:
        caveat = "" if has_checksums else " (no checksums: only the structure could be checked)"
        say(f"ok: {_summary(stored)}{caveat}")
    else:
        say("\n".join(f"damaged: {problem}" for problem in problems))
    raise typer.Exit(0 if report["ok"] else output.NO)


def diff(
    first: Source,
    second: Source,
    rules: RulesFile = None,
    entry: Entry = None,
    rtol: Annotated[float | None, typer.Option(min=0, help="Relative tolerance.")] = None,
    atol: Annotated[float | None, typer.Option(min=0, help="Absolute tolerance.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare two checkpoints of any format and layout. Exit with 1 if they differ.

    --entry and --rules apply to the first. With no tolerance, dtypes and bits must be equal.
    """
    from anyshard.rules import as_rules

    ends, applied = (_open(first, entry), _open(second)), as_rules(rules)
    for stored in ends:
        _require_readable(stored, applied, _LEAVE_OUT)
    warnings = [line for stored in ends for line in _warn(stored)]
    tolerance = None if rtol is None and atol is None else (rtol or 0.0, atol or 0.0)
    if any(map(math.isnan, tolerance or ())):
        raise InvalidValueError("a tolerance must be a number")
    from anyshard.checkpoint.diff import Comparison

    comparison = Comparison(*ends, applied, tolerance)
    with progress.bar("comparing", comparison.nbytes) as advance:
        found = comparison.run(advance)
    if as_json:
        listed = [d._replace(largest=None) if d.largest == math.inf else d for d in found]
        report = {"same": not found, "compared": len(comparison.shared), "warnings": warnings}
        print_json({**report, "differences": [difference._asdict() for difference in listed]})
    elif found:
        print_table(["key", "difference", "detail"], (difference[:3] for difference in found))
        say(f"\n{len(found)} difference(s); {len(comparison.shared)} tensor(s) compared")
    else:
        say(f"the same: {len(comparison.shared)} tensor(s) compared")
    raise typer.Exit(output.NO if found else 0)


def convert(
    source: Source,
    destination: Annotated[str, typer.Argument(help="The folder to write.", show_default=False)],
    to: Annotated[
        Format, typer.Option("--to", "--format", help="What to write.")
    ] = Format.ANYSHARD,
    dtype: Annotated[
        str | None, typer.Option(help="Cast floating-point tensors, as to bfloat16.")
    ] = None,
    max_shard_size: Annotated[str, typer.Option(help="Of the tensors in one file.")] = "5GB",
    rules: RulesFile = None,
    entry: Entry = None,
    config: Annotated[
        str | None,
        typer.Option(help="For Hugging Face: a config.json, or a folder with it and a tokenizer."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Rewrite a checkpoint in anyshard's format or Hugging Face's, with little memory."""
    from anyshard.formats import buffer_records, detect, huggingface, storage
    from anyshard.formats.model_writer import ByteCopy
    from anyshard.rules import as_rules

    limit, applied = huggingface.parse_size(max_shard_size), as_rules(rules)
    if dtype is not None:
        dtype = _DTYPES.get(name := dtype.lower().removeprefix("torch."), name)
        if dtype not in _CASTS:
            raise InvalidValueError(f"--dtype must be one of {', '.join(_CASTS)}: got {name!r}")
    if config is not None and to is Format.ANYSHARD:
        raise InvalidValueError("--config is for --to huggingface")
    whole, path = _open(source), storage.as_place(destination)
    stored, notes = whole if entry is None else whole.entry(entry), []
    beside = storage.as_place(config or detect.home_of(stored))
    extras = {} if to is Format.ANYSHARD else huggingface.companions(beside)
    if to is not Format.ANYSHARD and entry is None:
        from anyshard.formats.runs import model_within

        settings = None if applied else json.loads(extras.get(huggingface.CONFIG, "{}"))
        if (stored := model_within(whole, settings)) is not whole:
            notes.append("only the model's weights were taken")
    _require_readable(stored, applied, _LEAVE_OUT)
    if to is not Format.ANYSHARD or applied or entry:  # the records go by the checkpoint's keys
        stored, _ = buffer_records.split(stored)
        if buffer_records.split(whole)[1].differing:
            notes.append("buffers that differ between ranks have the first rank's values")
    home, warnings = detect.home_of(stored), _warn(stored)
    if os.path.realpath(path) in map(os.path.realpath, (home, whole.location)):
        raise InvalidValueError(f"{path} is the source's own folder; convert into another")
    job: Any
    if to is not Format.ANYSHARD and not (applied or dtype) and ByteCopy.is_possible(stored):
        job = ByteCopy(stored)
    else:
        from anyshard.checkpoint.convert import Conversion
        from anyshard.integrations.huggingface.precision import float32_keys_of

        float32 = float32_keys_of(stored, applied, dtype, beside) if dtype else []
        job = Conversion(stored, applied, dtype, set(float32))
    written = [i for i in job.items if to is not Format.ANYSHARD or job.owners[i.name] == i.name]
    with progress.bar("converting", nbytes := sum(item.nbytes for item in written)) as advance:
        write = job.to_ours if to is Format.ANYSHARD else partial(job.to_huggingface, extras=extras)
        names = write(path, limit, advance=advance)
    notes += [] if to is Format.ANYSHARD else _huggingface_notes(stored, path, bool(applied))
    if as_json:
        report = {"path": path, "format": "anyshard" if to is Format.ANYSHARD else "safetensors"}
        counts = {"tensors": len(job.items), "bytes": nbytes}
        print_json({**report, **counts, "files": names, "notes": notes, "warnings": warnings})
        return
    say(f"wrote {path}: {len(job.items)} tensor(s), {human_bytes(nbytes)} in {len(names)} file(s)")
    for note in notes:
        say(f"note: {note}", to_errors=True)


def _huggingface_notes(stored: "Stored", path: str, has_rules: bool) -> list[str]:
    from anyshard.formats.storage import storage_of

    notes = []
    nested = [tensor.path[0] for tensor in stored.tensors.values() if len(tensor.path) > 1]
    if nested and not has_rules:
        notes.append(f"keys keep prefixes such as '{nested[0]}.'; --entry {nested[0]} drops it")
    if stored.values:
        notes.append("plain values have no place in this format, and were left out")
    if not storage_of(path).exists(os.path.join(path, "config.json")):
        notes.append("from_pretrained also needs a config.json; --config copies one")
    return notes


COMMANDS: list[Callable[..., None]] = [inspect, verify, diff, convert]
