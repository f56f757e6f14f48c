"""`materialize`: allocates and initialises what a model has on the meta device."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn

from anyshard.comm.device_mesh import device_of
from anyshard.comm.world import current_job
from anyshard.errors import InvalidTypeError, InvalidValueError, list_problems
from anyshard.geometry.mesh import Mesh
from anyshard.runtime import devices, dtensor_private, module_private
from anyshard.tensor import dtensor, subclasses
from anyshard.tensor.local import as_local, has_memory, layout_of, local_part
from anyshard.tensor.meta import become, empty_sharded_like, with_attributes_of
from anyshard.tensor.operators import collectives
from anyshard.tensor.sharded import ShardedTensor

M = TypeVar("M", bound=nn.Module)
Initialiser = Callable[[nn.Module], object]

_HOOKS = ("reset_parameters", "_reset_parameters", "init_weights")
_EMPTIED = "_anyshard_emptied"  # on a module: the names of the buffers that `to_empty` has wiped
_UNSET = {True: 0xFF, False: 0xA5}  # each byte of a new tensor: NaN in any float, else a pattern


@dataclass(eq=False)
class _ModelTensor:
    """One parameter or buffer, and every place at which the model has it."""

    name: str
    tensor: torch.Tensor
    places: list[tuple[nn.Module, dict[str, Any], str]] = field(default_factory=list)

    def put(self, tensor: torch.Tensor) -> None:
        for _, slots, key in self.places:
            slots[key] = tensor


def materialize(model: M, device: Any = None, *, init: Initialiser | None = None) -> M:
    """Allocates and initialises a model's meta parameters and buffers, and returns the model.

    Collective among the ranks of its sharded tensors. Tensors keep their identity and their ties,
    and those that have values already keep them. Each module, children first, is initialised by
    its `reset_parameters` (else `_reset_parameters` or `init_weights`), then by the transformers
    model that it is in, then by `init`. Tensors that none of these sets in full stay on the meta
    device, and an error names them.

    Args:
        device: by default a sharded tensor's mesh's, and for plain ones that of the others.
        init: called with each module, under `torch.no_grad()`.
    """
    if not isinstance(model, nn.Module):
        raise InvalidTypeError(f"materialize takes a module, not {type(model).__name__}")
    materialize_some(model, None, device, init)
    return model


def materialize_some(
    model: nn.Module,
    ids: Container[int] | None,
    device: Any = None,
    init: Initialiser | None = None,
) -> None:
    """As `materialize`, for the tensors with these ids, or else for all."""
    entries = _entries(model)
    pending = [e for e in entries if e.tensor.is_meta and (ids is None or id(e.tensor) in ids)]
    meshes = list(dict.fromkeys(filter(None, (_mesh(entry.tensor) for entry in pending))))
    home = _home(entries) if device is None else torch.device(device)
    if home.type == "meta":
        raise InvalidValueError("materialize needs a real device, not meta")

    made: dict[_ModelTensor, torch.Tensor] = {}
    for entry in pending:
        mesh = _mesh(entry.tensor) if device is None else None
        made[entry] = _allocate(entry, home if mesh is None else device_of(mesh, home))
    for is_quick in (True, False):
        if pending:
            try:
                with torch.no_grad(), torch.device(home), _exposed(entries, pending, made):
                    _initialise(model, pending, init, is_quick)
            except Exception as error:
                _on_any_rank([], meshes, error)
                raise
            unset = _on_any_rank([e.name for e in pending if _is_unset(made[e])], meshes)
            pending = [entry for entry in pending if entry.name in unset]
    for entry, tensor in made.items():
        if entry not in pending:
            _install(entry, tensor)
    if pending:
        headline = (
            "nothing initialised these tensors, or not in full, so they are still on the meta "
            "device. Set them in their module's reset_parameters(), or pass init=:"
        )
        raise InvalidValueError(list_problems(headline, list(map(_described, pending)), limit=100))


def unsaved_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """The model's plain buffers that are not persistent, by name."""
    found = {}
    for prefix, module in model.named_modules():
        for key in sorted(module_private.non_persistent_names(module)):
            buffer = module_private.tensor_slots(module)[1].get(key)
            if buffer is not None and _is_plain(buffer):
                found[f"{prefix}.{key}" if prefix else key] = buffer
    return found


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return type(tensor) is torch.Tensor and is_dense and (tensor.is_meta or has_memory(tensor))


def initial_values(
    model: nn.Module, buffers: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """By name, what the model's initialisers make of those of these plain buffers that they set.

    The model and the random number generators stay as they are. Not collective.
    """
    names = {id(buffer): name for name, buffer in buffers.items()}
    entries = _entries(model) if names else []
    pending = [entry for entry in entries if id(entry.tensor) in names]
    made = {entry: _allocate(entry, entry.tensor.device) for entry in pending}
    for is_quick in (True, False):
        if pending:
            home = pending[0].tensor.device
            forked = [home] if devices.is_accelerator(home) else []
            with (
                torch.random.fork_rng(forked, device_type=home.type),
                torch.no_grad(),
                torch.device(home),
                _exposed(entries, pending, made),
            ):
                _initialise(model, pending, None, is_quick)
            pending = [entry for entry in pending if _is_unset(made[entry])]
    return {names[id(entry.tensor)]: made[entry] for entry in made if entry not in pending}


def mark_if_emptied(model: nn.Module, convert: Callable[..., Any], recurse: bool = True) -> None:
    """Follows `model._apply(convert, recurse)`. After `to_empty`, marks what no load will fill.

    Buffers that are not persistent get NaN, or a pattern of bits, so that `initialise_emptied` can
    tell whether the program has set them since.
    """
    is_to_empty = getattr(convert, "__qualname__", "").startswith("Module.to_empty.")
    for name, buffer in unsaved_buffers(model).items() if is_to_empty else ():
        prefix, _, key = name.rpartition(".")
        if not buffer.is_meta and (recurse or not prefix):
            vars(model.get_submodule(prefix)).setdefault(_EMPTIED, set()).add(key)
            buffer.detach().copy_(_allocate(_ModelTensor(name, buffer), buffer.device))


def emptied_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """By name, the buffers that `mark_if_emptied` has marked, whether or not they are set now."""
    found = {}
    for name, buffer in unsaved_buffers(model).items():
        prefix, _, key = name.rpartition(".")
        if key in vars(model.get_submodule(prefix)).get(_EMPTIED, ()):
            found[name] = buffer
    return found


def initialise_emptied(model: nn.Module) -> None:
    """Initialises the buffers that `mark_if_emptied` has marked, and that nothing has set since."""
    if not any(_EMPTIED in vars(module) for module in model.modules()):
        return
    unset = {name: buffer for name, buffer in emptied_buffers(model).items() if _is_unset(buffer)}
    made = initial_values(model, unset)
    for name, values in made.items():
        unset[name].detach().copy_(values)
    if lacking := [name for name in unset if name not in made]:
        headline = (
            "nothing initialised these buffers, which to_empty has wiped. Set them after "
            "to_empty, or in their module's reset_parameters():"
        )
        raise InvalidValueError(list_problems(headline, lacking, limit=100))
    for module in model.modules():
        vars(module).pop(_EMPTIED, None)


def _entries(model: nn.Module) -> list[_ModelTensor]:
    found: dict[int, _ModelTensor] = {}
    for prefix, module in model.named_modules():
        for slots in module_private.tensor_slots(module):
            for key, tensor in slots.items():
                if tensor is not None:
                    entry = _ModelTensor(f"{prefix}.{key}" if prefix else key, tensor)
                    found.setdefault(id(tensor), entry).places.append((module, slots, key))
    return list(found.values())


def _described(entry: _ModelTensor) -> str:
    kind = "parameter" if isinstance(entry.tensor, nn.Parameter) else "buffer"
    return f"{entry.name} (a {kind} of {type(entry.places[0][0]).__name__})"


def _mesh(tensor: torch.Tensor) -> Mesh | None:
    if not isinstance(tensor, ShardedTensor) and not dtensor.is_dtensor(tensor):
        return None
    sharding = layout_of(tensor, "a parameter").sharding
    return None if sharding is None else sharding.mesh


def _home(entries: list[_ModelTensor]) -> torch.device:
    """The device for plain tensors."""
    default = torch.get_default_device()
    default = devices.CPU if default.type == "meta" else default
    if mesh := next(filter(None, (_mesh(entry.tensor) for entry in entries)), None):
        return device_of(mesh, default)
    return next((entry.tensor.device for entry in entries if not entry.tensor.is_meta), default)


def _allocate(entry: _ModelTensor, device: torch.device) -> torch.Tensor:
    """A real tensor filled with `_UNSET`. A ShardedTensor stands in for a DTensor until the end."""
    local, dtype = as_local(entry.tensor, entry.name), entry.tensor.dtype
    if local.sharding is None:
        tensor = torch.empty(local.shape, dtype=dtype, device=device)
    else:
        tensor = empty_sharded_like(local, device)
    for part in as_local(tensor, entry.name).shards.parts:
        part.view(-1).view(torch.uint8).fill_(_UNSET[dtype.is_floating_point or dtype.is_complex])
    tensor = with_attributes_of(entry.tensor, tensor)
    vars(tensor).pop("_is_hf_initialized", None)  # or transformers would pass over it
    return tensor


def _is_unset(tensor: torch.Tensor) -> bool:
    """Whether an element is as `_allocate` left it, or was computed from one that was."""
    for part in as_local(tensor, "a parameter").shards.parts:
        if not part.numel():
            continue
        part = torch.view_as_real(part) if part.is_complex() else part
        if part.is_floating_point() and part.itemsize > 1:
            is_unset = part.detach().amax().isnan()
        else:
            raw = part.detach().contiguous().view(-1).view(torch.uint8).view(-1, part.itemsize)
            marked = (raw == _UNSET[part.is_floating_point()]).all(1)
            is_rare = part.itemsize >= 4 or part.dtype == torch.bool  # else data may look so too
            is_unset = marked.any() if is_rare else marked.all()
        if is_unset:
            return True
    return False


def _on_any_rank(names: list[str], meshes: list[Mesh], error: Exception | None = None) -> set[str]:
    """The union of the ranks' `names`. If any passes an `error`, all raise. Collective."""
    job, found = current_job(), set(names)
    for ranks in collectives.relay_groups(meshes):
        answers = job.group(ranks).run(
            "materialize", lambda call: call.gather(sorted(found), list[str], error=error)
        )
        found.update(name for answer in answers for name in answer.value)
    return found


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """A dummy that an initialiser may write to with no effect. That of a buffer has its values."""
    if not isinstance(tensor, nn.Parameter):
        return tensor.clone()
    blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(blank, tensor.requires_grad)


@contextmanager
def _exposed(
    entries: list[_ModelTensor], pending: list[_ModelTensor], made: dict[_ModelTensor, torch.Tensor]
) -> Iterator[None]:
    """Gives the model the new tensors that are still to be set, and stand-ins for all others."""
    wanted = set(pending)
    try:
        for entry in entries:
            entry.put(made[entry] if entry in wanted else _stand_in(made.get(entry, entry.tensor)))
        yield
        for entry in pending:  # an initialiser may have assigned a tensor, not written to ours
            _, slots, key = entry.places[0]
            if (given := slots.get(key)) is not made[entry] and given is not None:
                if given.shape != made[entry].shape:
                    raise InvalidValueError(
                        f"{entry.name} has shape {tuple(made[entry].shape)}, but its initialiser "
                        f"replaced it with a tensor of shape {tuple(given.shape)}"
                    )
                if not given.is_meta:
                    made[entry].copy_(given)
    finally:
        for entry in entries:
            entry.put(entry.tensor)


def _initialise(
    model: nn.Module, pending: list[_ModelTensor], init: Initialiser | None, is_quick: bool
) -> None:
    """Runs the initialisers of the modules that have, or whose children have, pending tensors.

    The quick pass takes two liberties. It leaves out PyTorch's defaults in a transformers model,
    which overwrites them. And only its first holder sets a tied tensor, so that an output layer
    does not undo an embedding's zero row.
    """
    holders = {id(module) for entry in pending for module, _, _ in entry.places}
    borrowed: dict[int, list[tuple[dict[str, Any], str]]] = {}
    if is_quick:
        for entry in pending:
            for module, slots, key in entry.places:
                if module is not entry.places[0][0] and not any(True for _ in module.children()):
                    borrowed.setdefault(id(module), []).append((slots, key))
    visited: dict[int, bool] = {}

    def visit(module: nn.Module, outer: Initialiser | None) -> bool:
        if id(module) in visited:
            return visited[id(module)]
        own = _transformers_initialiser(module)
        below = [visit(child, own or outer) for child in module.children()]
        is_needed = visited[id(module)] = any(below) or id(module) in holders
        if is_needed:
            hidden = [(slots, key, slots[key]) for slots, key in borrowed.get(id(module), ())]
            for slots, key, tensor in hidden:
                slots[key] = _stand_in(tensor)
            if not own and not (outer and is_quick) and (hook := _hook(module)):
                hook()
            if theirs := own or outer:
                theirs(module)
            for slots, key, tensor in hidden:
                slots[key] = tensor
            if init:
                init(module)
        return is_needed

    visit(model, None)


def _transformers_initialiser(module: nn.Module) -> Initialiser | None:
    is_theirs = any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)
    return getattr(module, "_init_weights", None) if is_theirs else None


def _hook(module: nn.Module) -> Callable[[], object] | None:
    """The module's own initialiser, if it has one that needs no arguments."""
    for name in _HOOKS:
        if callable(hook := getattr(module, name, None)):
            try:
                inspect.signature(hook).bind()
            except TypeError:
                continue
            return hook  # type: ignore[no-any-return]
    return None


def _install(entry: _ModelTensor, tensor: torch.Tensor) -> None:
    """Gives the model's own tensor the new contents, so that whoever refers to it sees them."""
    old: Any = entry.tensor
    if dtensor.is_dtensor(old):
        assert isinstance(tensor, ShardedTensor)
        part = tensor._shards.parts[0]
        if subclasses.has_extension(local := local_part(old)):
            part = subclasses.with_master_weight(local, part)
        tensor = with_attributes_of(old, dtensor_private.dtensor_maker(old)(part))
        vars(tensor).pop("_is_hf_initialized", None)
    elif subclasses.has_extension(old):
        tensor = nn.Parameter(subclasses.with_master_weight(old, tensor), old.requires_grad)
    old.grad = None
    try:
        become(old, tensor, entry.name)
    except InvalidValueError:
        if isinstance(old, nn.Parameter) and isinstance(old, ShardedTensor):
            raise
        entry.put(tensor)
