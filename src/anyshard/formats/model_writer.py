"""Writes a Hugging Face folder from one process."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from anyshard.formats import huggingface, safetensors
from anyshard.formats.files import STEP_BYTES, Files
from anyshard.formats.safetensors import Item
from anyshard.formats.storage import is_url
from anyshard.formats.stored import DTYPES, Stored
from anyshard.formats.transactions import new_transaction
from anyshard.geometry import strided
from anyshard.geometry.layout import row_major_strides
from anyshard.planner.schedule import DEFAULT_BUFFER_BYTES
from anyshard.progress import Advance
from anyshard.settings import timeout

_SCALED_METHODS = ("compressed-tensors", "fbgemm_fp8", "fp8")


def write_model(
    path: str,
    items: Sequence[Item],
    limit: int,
    extras: Mapping[str, bytes],
    is_published: bool,
    bytes_of: Callable[[Item], Iterable[memoryview]],
) -> list[str]:
    """Returns the names of the weights' files, each of which has at most `limit` bytes."""
    single = huggingface.weights_name(extras)
    files = huggingface.shards(items, limit, single)
    marks = {} if is_published else safetensors.AS_IN_MEMORY
    headers = {name: safetensors.header_of(held, marks) for name, held in files.items()}
    transaction = new_transaction(path, timeout(), huggingface.index_name(single))
    with transaction:
        for name, held in files.items():
            file = transaction.site.model_file(name)
            with safetensors.writing(file, headers[name], held, DEFAULT_BUFFER_BYTES) as writer:
                for item in held:
                    for data in bytes_of(item):
                        writer.write(data)
        huggingface.commit(transaction, files, extras, single)
    return list(map(transaction.site.final_name, files))


class ByteCopy:
    """A conversion that changes no tensor. It does without PyTorch, whose import takes a second."""

    def __init__(self, stored: Stored) -> None:
        self._stored = stored
        self.items = [Item(key, each.dtype, each.shape) for key, each in stored.tensors.items()]

    @staticmethod
    def is_possible(stored: Stored) -> bool:
        """Whether each tensor's bytes lie on a disk in stretches that just follow each other."""
        return not is_url(stored.location) and all(
            strided.span(part.box.sizes, row_major_strides(tensor.shape)) == part.box.numel
            and part.extent.is_dense(part.box.sizes)
            for tensor in stored.tensors.values()
            for part in tensor.boxes
        )

    def to_huggingface(
        self, path: str, limit: int, extras: dict[str, bytes], advance: Advance
    ) -> list[str]:
        """Returns the names of the weights' files. A tied tensor is written under each name."""
        stored, buffer = self._stored, memoryview(bytearray(8 * STEP_BYTES))

        def bytes_of(item: Item) -> Iterator[memoryview]:
            for part in sorted(stored.tensors[item.name].boxes, key=lambda part: part.box):
                extent, nbytes = part.extent, part.box.numel * DTYPES[item.dtype][0]
                for position in range(0, nbytes, len(buffer)):
                    files.read(extent, position, out := buffer[: nbytes - position])
                    yield out
                    advance(len(out))

        extras = with_stated_dtype(extras, self.items, None, is_quantised=True)
        with Files(stored) as files:
            return write_model(path, self.items, limit, extras, stored.is_published, bytes_of)


def with_stated_dtype(
    extras: Mapping[str, bytes], items: Sequence[Item], cast: str | None, is_quantised: bool
) -> dict[str, bytes]:
    """`extras` with the weights' main dtype in config.json, since `from_pretrained` casts to it.

    After a `cast`, the configurations within it have that dtype too, such as `text_config`. If one
    says that the weights are float8 or int8, and none is, it no longer does.
    """
    files, weights = dict(extras), dict[str, int]()
    for item in items:
        if "float" in item.dtype and DTYPES[item.dtype][0] > 1:
            weights[item.dtype] = weights.get(item.dtype, 0) + item.nbytes
    if weights and "config.json" in files and huggingface.diffusers_settings(files) is None:
        settings = json.loads(files["config.json"])
        main = cast if cast in weights else max(weights, key=weights.__getitem__)
        for config in _configs_in(settings):
            if cast or config is settings:
                config |= dict.fromkeys(config.keys() & {"dtype", "torch_dtype"} or {"dtype"}, main)
            scheme = config.get("quantization_config")
            is_scaled = isinstance(scheme, dict) and scheme.get("quant_method") in _SCALED_METHODS
            if is_scaled and not is_quantised:
                del config["quantization_config"]
        files["config.json"] = huggingface.pretty(settings)
    return files


def _configs_in(config: dict[str, Any]) -> list[dict[str, Any]]:
    """A model's configuration, and those of its parts."""
    parts = (
        part
        for name, part in config.items()
        if isinstance(part, dict) and name != "quantization_config"
        if part.keys() & {"model_type", "dtype", "torch_dtype"}
    )
    return [config, *(each for part in parts for each in _configs_in(part))]
