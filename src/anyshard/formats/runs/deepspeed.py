"""DeepSpeed's checkpoints, as a model and an optimizer whose state goes by parameter name.

A model file lists the parameters of each group. Each rank's optimizer file has, for each group, a
flat tensor of float32 weights, and one like it for each of the optimizer's moments.

| stage | a group's flat tensors, one after another, hold |
| --- | --- |
| 1 and 2 | the group's parameters end to end |
| 3 | on each rank, an equal part of each parameter in turn |

Only the first rank's files are read to list the checkpoint. Another's wait until they are needed.
"""

from __future__ import annotations

import math
import operator
import os
import re
from collections.abc import Callable, Collection, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from anyshard.errors import CheckpointError, MissingFileError
from anyshard.formats import huggingface, pickles
from anyshard.formats.archive import Archive, note_file, parsing
from anyshard.formats.pickles import PickledTensor
from anyshard.formats.storage import inside, read_whole, storage_of
from anyshard.formats.stored import (
    DTYPES,
    Boxes,
    Extent,
    Path,
    Stored,
    StoredBox,
    StoredTensor,
    UnreadableError,
    is_shape,
    key_of,
)
from anyshard.geometry.box import Box, Shape, boxes_of_range
from anyshard.geometry.layout import row_major_strides

FORMAT = "deepspeed"
KIND = "DeepSpeed optimizer"  # in the place of an optimizer's class

_OPTIMIZER_FILE = re.compile(r"(\w*)zero_pp_rank_(\d+)_mp_rank_00_optim_states\.pt")
_MODEL_FILE = re.compile(r"(zero_pp_rank_\d+_)?mp_rank_\d+_model_states\.pt")
_VARIANTS = {
    r"layer_\d+-model": "pipeline parallelism",
    r".*mp_rank_(?!00_)\d+_(model|optim)_states": "tensor or pipeline parallelism",
    r"expp_rank_|layer_\d+_expert": "expert parallelism",
}
# The entries of a model file that say where tensors lie, or that only DeepSpeed has a use for.
_OWN_ENTRIES = {
    *("module", "optimizer", "buffer_names", "param_shapes", "shared_params", "ds_config"),
    *("frozen_param_shapes", "frozen_param_fragments", "sparse_tensor_module_names"),
}
_MOST_PADDING = 16  # elements for each rank, at the end of a group


def open_folder(folder: str, names: Collection[str]) -> Stored | None:
    """Takes a step's folder, or the one above it, whose file `latest` names a step."""
    if any(_MODEL_FILE.fullmatch(name) or _OPTIMIZER_FILE.fullmatch(name) for name in names):
        return _read(folder, folder, names)
    if "latest_universal" in names and "latest" not in names:
        raise _unread(folder, "the universal format")
    if (
        "latest" not in names
        or storage_of(folder).kind(latest := os.path.join(folder, "latest")) != "file"
    ):
        return None
    step = inside(folder, read_whole(latest, 1024).decode("utf-8-sig", "replace").strip(), latest)
    if storage_of(step).kind(step) != "folder":
        raise MissingFileError(f"{latest} names {step}, which is missing")
    return _read(folder, step, storage_of(step).names(step))


def _unread(folder: str, variant: str) -> UnreadableError:
    return UnreadableError(
        f"{folder} is a DeepSpeed checkpoint with {variant}, which anyshard doesn't read. Convert "
        "it with DeepSpeed's own tools first"
    )


def _read(location: str, folder: str, names: Collection[str]) -> Stored:
    for pattern, variant in _VARIANTS.items():
        if any(re.match(pattern, name) for name in names):
            raise _unread(folder, variant)
    stored = Stored(location, FORMAT, weights_key="model")
    above = os.path.dirname(folder.rstrip("/"))
    if huggingface.CONFIG not in names and above:
        stored.home = above
    is_partitioned = any(name.startswith("zero_pp") and "_model_" in name for name in names)
    first = os.path.join(folder, _model_name(0 if is_partitioned else None))
    archive = Archive.of_file(first, stored)
    with parsing(first):
        state = archive.value
        if state.get("param_shapes"):
            _Run(stored, folder, names, archive, is_partitioned).add()
        else:
            _add_without_zero(stored, archive)
        archive.add(stored, (), {k: v for k, v in state.items() if k not in _OWN_ENTRIES})
    return stored


def _add_without_zero(stored: Stored, archive: Archive) -> None:
    archive.add(stored, ("model",), archive.value["module"])
    if not isinstance(optimizer := archive.value.get("optimizer"), dict):
        return
    if "param_groups" in optimizer:
        archive.add(stored, ("optim",), optimizer | {"kind": KIND})
    else:
        stored.blocked["optim"] = (
            "without ZeRO, the optimizer of a 16-bit run is not read, nor are its float32 weights"
        )


def _model_name(rank: int | None) -> str:
    return f"{'' if rank is None else f'zero_pp_rank_{rank}_'}mp_rank_00_model_states.pt"


def _mixed(file: str, step: Any, other: str, other_step: Any) -> CheckpointError:
    return CheckpointError(
        f"the checkpoint has files of different steps: {file} is of step {step}, and {other} of "
        f"step {other_step}. Copy all the files of one step again"
    )


class _Parts(NamedTuple):
    """One flat tensor in each rank's file."""

    files: list[str]
    archive: Callable[[int], Archive]
    find: Callable[[Any], Any]  # the tensor, within what an archive holds
    dtype: str

    def extent(self, rank: int, offset: int, sizes: Shape) -> Extent:
        """Of a box whose elements lie together, from `offset` on."""
        archive = self.archive(rank)
        with parsing(self.files[rank]):
            flat = self.find(archive.value)
            is_flat = flat.dtype == self.dtype and flat.strides == (1,)
            if not is_flat or offset + math.prod(sizes) > flat.shape[0]:
                raise ValueError("its part of the weights is not as the first rank's file says")
            whole = archive.extent(flat)
        start = whole.start + offset * DTYPES[self.dtype][0]
        return Extent.dense(whole.file, start, sizes, self.dtype)._replace(record=whole.record)


class _FlatBoxes(Boxes):
    """Element i lies on rank (`first` + i) // `length`, at `offset` plus the remainder."""

    def __init__(self, shape: Shape, parts: _Parts, first: int, length: int, offset: int) -> None:
        self._shape, self._parts = shape, parts
        self._first, self._length, self._offset = first, length, offset

    def __iter__(self) -> Iterator[StoredBox]:
        return self.touching(Box.whole(self._shape))

    def touching(self, region: Box) -> Iterator[StoredBox]:
        if not region.numel:
            return
        shape, first, length = self._shape, self._first, self._length
        low = first + self._position(region.offsets)
        high = first + self._position(tuple(end - 1 for end in region.ends))
        for rank in range(low // length, high // length + 1):
            start = rank * length - first
            for box in boxes_of_range(shape, max(start, 0), min(start + length, math.prod(shape))):
                if box.intersect(region) or not shape:
                    offset = self._offset + self._position(box.offsets) - start
                    locate = partial(self._parts.extent, rank, offset, box.sizes)
                    yield StoredBox(box, self._parts.files[rank], locate)

    def _position(self, index: Shape) -> int:
        return sum(map(operator.mul, index, row_major_strides(self._shape)))


def _zero_state(value: Any) -> Any:
    return value["optimizer_state_dict"]


def _masters(group: int, value: Any) -> Any:
    state = _zero_state(value)
    return (state.get("fp32_flat_groups") or state["single_partition_of_fp32_groups"])[group]


def _inner_state(value: Any) -> Any:
    """The state dict of the optimizer that ZeRO wraps. It has one parameter for each group."""
    state = _zero_state(value)
    return state.get("optimizer_state_dict", state.get("base_optimizer_state"))


def _moment(group: int, field: str, value: Any) -> Any:
    return _inner_state(value)["state"][group][field]


def _steps_taken(archive: Archive) -> int | None:
    """The optimizer's own count, if it keeps one."""
    if not isinstance(inner := _inner_state(archive.value), dict):
        return None
    places = [*list(inner["state"].values())[:1], *inner["param_groups"][:1]]
    step = next((place["step"] for place in places if "step" in place), None)
    if isinstance(step, PickledTensor):
        return int(np.frombuffer(archive.bytes_of(step), step.dtype)[0])
    return step and int(step)


class _Run:
    """Adds a ZeRO checkpoint to `stored`. `model` is the first rank's model file."""

    def __init__(
        self, stored: Stored, folder: str, names: Collection[str], model: Archive, is_stage_3: bool
    ) -> None:
        self._stored, self._folder = stored, folder
        self._model, self._is_stage_3 = model, is_stage_3
        found = [match for name in names if (match := _OPTIMIZER_FILE.fullmatch(name))]
        if len({match[1] for match in found}) > 1:
            raise CheckpointError(f"{folder} has optimizer files of two runs; keep those of one")
        name = f"{found[0][1] if found else ''}zero_pp_rank_{{}}_mp_rank_00_optim_states.pt"
        first = Archive.of_file(os.path.join(folder, name.format(0)), stored)
        self._zero = _zero_state(first.value)
        counts = self._zero["partition_count"]
        counts = set(counts) if isinstance(counts, list) else {counts}
        if len(counts) > 1 or self._zero.get("ds_zero_partition_groups"):
            raise _unread(folder, "expert parallelism")
        (self._size,) = counts
        if len(found) > self._size:
            raise CheckpointError(
                f"{folder} has the files of {len(found)} ranks, but its first was saved by one of "
                f"{self._size}. Files of an earlier run may be left there; remove them"
            )
        self._optimizer_files, self._model_files = list[str](), list[str]()
        for rank in range(self._size):  # which ends at the first that is missing
            self._optimizer_files.append(os.path.join(folder, name.format(rank)))
            self._model_files += [os.path.join(folder, _model_name(rank))] * is_stage_3
            for file in (self._optimizer_files[-1], *self._model_files[-1:]):
                note_file(stored, file)
        self._first, self._steps = first, _steps_taken(first)
        self._optimizer_of, self._model_of = cache(self._open_optimizer), cache(self._open_model)

    def _open_optimizer(self, rank: int) -> Archive:
        file = self._optimizer_files[rank]
        archive = Archive.of_file(file, self._stored) if rank else self._first
        with parsing(file):
            if _zero_state(archive.value)["partition_count"] != self._zero["partition_count"]:
                raise CheckpointError(f"{file} was saved by another number of ranks than the first")
            if (steps := _steps_taken(archive)) != self._steps:
                raise _mixed(file, steps, self._optimizer_files[0], self._steps)
        return archive

    def _open_model(self, rank: int) -> Archive:
        file, wanted = self._model_files[rank], self._model.value["global_steps"]
        archive = Archive.of_file(file, self._stored) if rank else self._model
        with parsing(file):
            if archive.value["global_steps"] != wanted:
                raise _mixed(file, archive.value["global_steps"], self._model_files[0], wanted)
        return archive

    def _check_ranks(self, index: int, count: int) -> list[str]:
        for rank in range(index, self._size, count):
            self._open_optimizer(rank)
            if self._is_stage_3:
                self._open_model(rank)
        return []  # as in DeepSpeed, the client's state is that of the first rank

    def add(self) -> None:
        state, stored = self._model.value, self._stored
        stored.check_ranks = self._check_ranks
        self._check_steps(state["global_steps"] - state.get("skipped_steps", 0))
        groups = state["param_shapes"]
        if len(groups) != len(
            self._zero.get("fp32_flat_groups") or self._zero["single_partition_of_fp32_groups"]
        ):
            raise _unread(self._folder, "weights that are not in its optimizer files")
        self._layouts = [self._layout(group, shapes) for group, shapes in enumerate(groups)]
        for group, layout in enumerate(self._layouts):
            masters = self._parts(partial(_masters, group))
            for name, (shape, *place) in layout.items():
                self._add_flat(("model", name), shape, masters, *place)
        if self._is_stage_3:
            self._add_frozen(state.get("frozen_param_shapes") or {})
        # From stage 2 on, a save that keeps frozen parameters lists them, even if there are none.
        if self._zero.get("zero_stage", 0) >= 2 and state.get("frozen_param_shapes", {}) is None:
            stored.caveats.append(
                "it was saved with exclude_frozen_parameters, so it lacks any frozen weights. "
                "Those are in the model that the run began with"
            )
        self._add_the_modules_rest(state["module"], state.get("shared_params") or {})
        self._add_optimizer(_inner_state(self._first.value))

    def _check_steps(self, taken: int) -> None:
        """The optimizer has taken fewer steps than the model if a resume has left it out.

        The folder's name says nothing: a trainer may put a count of its own there.
        """
        model, first = f"the model file in {self._folder}", self._optimizer_files[0]
        if self._steps is not None and self._steps > self._model.value["global_steps"]:
            raise _mixed(model, taken, first, self._steps)
        if self._steps is not None and self._steps < taken and not self._has_the_models_weights():
            raise _mixed(model, taken, first, self._steps)
        if self._steps is None and not self._is_stage_3 and not self._has_the_models_weights():
            raise CheckpointError(
                f"the checkpoint has files of different steps: {model} and {first} have different "
                "weights. Copy all the files of one step again"
            )

    def _has_the_models_weights(self) -> bool:
        """Whether the first master weights round to the model's. Stage 3 has only the former."""
        if self._is_stage_3:
            self._stored.caveats.append(
                f"its optimizer has taken {self._steps} steps, fewer than its model. Unless a "
                "resume left the optimizer out, its files are of different steps"
            )
            return True
        weight = self._model.value["module"][next(iter(self._model.value["param_shapes"][0]))]
        rounded = _floats(self._model.bytes_of(weight, 4096), weight.dtype)
        masters = _masters(0, self._first.value)
        exact = _floats(self._first.bytes_of(masters, 4096), masters.dtype)[: len(rounded)]
        step = 2.0**-8 if DTYPES[weight.dtype][0] == 2 else 0
        return bool(np.allclose(rounded[: len(exact)], exact, step, 1e-7))

    def _layout(self, group: int, saved: dict[str, Any]) -> dict[str, tuple[Shape, int, int, int]]:
        """Each parameter of a group, with its shape and the other arguments of `_FlatBoxes`."""
        shapes = {name: _shape(shape) for name, shape in saved.items()}
        (length,), layout, used = _masters(group, self._first.value).shape, {}, 0
        if self._is_stage_3:
            for name, shape in shapes.items():
                share = -(-math.prod(shape) // self._size)
                layout[name], used = (shape, 0, share, used), used + share
            spare = length - used
        else:
            if "zero_stage" in self._zero:  # which leaves the padding out, unlike BF16_Optimizer
                length += (self._zero.get("group_paddings") or [0] * (group + 1))[group]
            gaps = self._zero.get("param_alignment_paddings") or {group: [0] * len(shapes)}
            for (name, shape), gap in zip(shapes.items(), gaps[group], strict=True):
                layout[name], used = (shape, used, length, 0), used + math.prod(shape) + abs(gap)
            spare = (length * self._size - used) // self._size
        if not 0 <= spare <= _MOST_PADDING:
            raise CheckpointError(
                f"{self._optimizer_files[0]} does not have the weights that the model file beside "
                "it lists. They may be of different runs, or the weights were offloaded to NVMe"
            )
        return layout

    def _parts(self, find: Callable[[Any], Any]) -> _Parts:
        return _Parts(
            self._optimizer_files, self._optimizer_of, find, find(self._first.value).dtype
        )

    def _add_flat(self, path: Path, shape: Shape, parts: _Parts, *place: int) -> None:
        key, boxes = key_of(path), _FlatBoxes(shape, parts, *place)
        self._stored.add(key, StoredTensor(path, shape, parts.dtype, boxes, key), parts.files[0])

    def _add_frozen(self, shapes: dict[str, Any]) -> None:
        def fragment(name: str, value: Any) -> Any:
            return value["frozen_param_fragments"][name]

        for name, saved in shapes.items():
            shape, find = _shape(saved), partial(fragment, name)
            parts = _Parts(self._model_files, self._model_of, find, find(self._model.value).dtype)
            self._add_flat(("model", name), shape, parts, 0, -(-math.prod(shape) // self._size), 0)

    def _add_the_modules_rest(self, module: dict[str, Any], ties: dict[str, str]) -> None:
        """Ties, buffers, extra state and, before stage 3, frozen parameters."""
        stored, buffers = self._stored, set(self._model.value["buffer_names"])
        if not self._is_stage_3:  # older releases list no ties
            trained = {v: k for k, v in module.items() if f"model.{k}" in stored.tensors}
            same = {k: trained.get(v) for k, v in module.items() if isinstance(v, PickledTensor)}
            ties = {k: source for k, source in same.items() if source} | ties
        for name, source in ties.items():
            if f"model.{source}" in stored.tensors and f"model.{name}" not in stored.tensors:
                tensor = stored.tensors[f"model.{source}"]
                stored.tensors[f"model.{name}"] = tensor._replace(path=("model", name))
        rest = {
            name: each for name, each in module.items() if f"model.{name}" not in stored.tensors
        }
        for name, each in list(rest.items()):
            if self._is_stage_3 and getattr(each, "shape", None) == (0,) and name not in buffers:
                del rest[name]
                stored.blocked[f"model.{name}"] = "DeepSpeed has saved no values for it"
                stored.blocked_tensors[f"model.{name}"] = "model"
        if rest:
            self._model.add(stored, ("model",), rest)

    def _add_optimizer(self, inner: Any) -> None:
        stored, first = self._stored, self._first
        if not isinstance(inner, dict):
            stored.blocked["optim"] = "DeepSpeed's elastic checkpoints have no hyperparameters"
            return
        groups: dict[int, dict[str, Any]] = {}
        states = {}
        for index, saved in enumerate(inner["param_groups"]):
            settings = {
                k: v for k, v in saved.items() if k not in ("params", "step", "param_names")
            }
            members: dict[str, list[Any]] = {}
            groups[index] = settings | {"params": members}
            for group in saved["params"]:
                fields = {k: v for k, v in saved.items() if k == "step"} | inner["state"].get(
                    group, {}
                )
                flat = [k for k, v in fields.items() if getattr(v, "shape", ()) and k != "step"]
                if any(len(fields[field].shape) != 1 for field in flat):
                    stored.blocked["optim"] = "its state is not one number for each weight"
                    return
                for name, (shape, *_) in self._layouts[group].items():
                    members[name] = ["float32", list(shape)]
                    states[name] = group, flat, {k: v for k, v in fields.items() if k not in flat}
        first.add(stored, ("optim",), {"kind": KIND, "param_groups": groups})
        for name, (group, flat, scalars) in states.items():
            shape, *place = self._layouts[group][name]
            if scalars:
                first.add(stored, ("optim", "state", name), scalars)
            for field in flat:
                parts = self._parts(partial(_moment, group, field))
                self._add_flat(("optim", "state", name, field), shape, parts, *place)


def _shape(saved: Any) -> Shape:
    if not is_shape(shape := pickles.sizes(saved)):
        raise ValueError("a parameter has a strange shape")
    return shape


def _floats(data: bytes, dtype: str) -> Any:
    if dtype == "bfloat16":  # the upper half of a float32
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, dtype).astype(np.float32)
