"""`Unit`: the parameters that one `fully_shard` call took, which are gathered together.

A unit's state is two facts: whether it has a buffer of whole parameters, and whether those are
*bound*, that is, registered in its modules in place of the shards. To release a unit is to drop
references. Memory that the program still refers to stays valid, as it would with any tensor.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from anyshard.errors import MismatchError
from anyshard.fsdp.buffers import Buffer
from anyshard.fsdp.exchange import Ticket, current_exchange
from anyshard.fsdp.layout import Entry, Gradients, Layout, Options, Reserve
from anyshard.fsdp.parameters import Slot
from anyshard.geometry.layout import row_major_strides
from anyshard.runtime import torch_private

Receiver = Callable[[Layout, Gradients], Gradients]

gathered: weakref.WeakValueDictionary[int, Unit] = weakref.WeakValueDictionary()
"""The units that have a buffer, by the `id` of its storage."""


class _Bind(torch.autograd.Function):
    """Whole parameters as a function of the shards.

    Autograd runs its backward when it has all of their gradients, by whatever route those came.
    """

    @staticmethod
    def forward(
        ctx: Any, layout: Layout, buffer: Buffer, receiver: Receiver, *shards: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.layout, ctx.receiver = weakref.ref(layout), receiver
        wholes = tuple(nn.Parameter(tensor, requires_grad=False) for tensor in buffer.tensors)
        ctx.mark_non_differentiable(
            *(whole for whole, s in zip(wholes, shards, strict=True) if not s.requires_grad)
        )
        return wholes

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        found = {index: g for index, g in enumerate(gradients) if g is not None}
        returned = ctx.receiver(ctx.layout(), found)
        return None, None, None, *map(returned.get, range(len(gradients)))


class Unit:
    def __init__(
        self,
        modules: Sequence[nn.Module],
        slots: Sequence[Slot],
        options: Options,
        reshard_after_forward: bool | int | None,
    ) -> None:
        self.modules, self.slots, self.options = list(modules), list(slots), options
        self.kind = ", ".join(type(module).__name__ for module in modules)
        self.name = ""  # within the outermost unit
        self.parent: Unit | None = None
        self.children: list[Unit] = []
        self.ignored: list[nn.Parameter] = []
        self.reshard_after_forward = reshard_after_forward
        self.reshard_after_backward = self.syncs_gradients = True
        self.forward_prefetch: list[Unit] = []
        self.backward_prefetch: list[Unit] = []
        self.ranks = tuple(sorted(options.mesh.ranks))
        self._start()

    def _start(self) -> None:
        self.exchange = current_exchange()
        self.number = self.exchange.enrol(self)
        self.layout = Layout([], self.options._replace(), self.title)  # `refresh` fills it
        self.buffer: Buffer | None = None
        self.reserve: Reserve | None = None
        self._is_bound = False
        self.is_kept = False  # the program asked for the buffer, so it may serve the next forward
        self.depth = 0  # forwards that are running
        self.uncalled: set[int] = set()  # modules of a list that this forward has yet to reach
        self.before: Unit | None = None  # whose forward ended just before this one's, last time
        self.after: Unit | None = None  # whose forward began next, last time
        self.held: Gradients = {}  # whole, and not yet reduced
        self._owned: set[int] = set()  # those of them that nothing else refers to
        self._witnesses: dict[int, tuple[torch.Tensor, int]] = {}
        self._ticket: Ticket | None = None
        self._shard_versions: list[tuple[int, int]] = []
        self._whole_versions: list[int] = []

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the settings, and is a unit of its own."""
        names = list(vars(self))
        return {name: vars(self)[name] for name in names[: names.index("exchange")]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    @property
    def title(self) -> str:
        return f"{self.name!r} ({self.kind})" if self.name else self.kind

    @property
    def root(self) -> Unit:
        return self if self.parent is None else self.parent.root

    def tree(self) -> Iterator[Unit]:
        yield self
        for child in self.children:
            yield from child.tree()

    def contains(self, other: Unit) -> bool:
        return other is self or (other.parent is not None and self.contains(other.parent))

    def refresh(self) -> None:
        """Takes in what the program has done to the shards, such as `to()` or `to_empty()`."""
        if self.buffer is not None and not (
            self.is_kept and self._shard_versions == self._versions()
        ):
            self.release()
        self.unbind()
        if not self.layout.is_current(self.options):
            self.release()
            old, self.layout = self.layout, Layout(self.slots, self.options, self.title)
            if [id(e.parameter) for e in old.entries] != [
                id(e.parameter) for e in self.layout.entries
            ]:
                self.take_gradients()
        self.reserve = None
        for index, (gradient, version) in self._witnesses.items():
            now = self.layout.entries[index].parameter.grad
            if now is not gradient or torch_private.version(gradient) != version:
                self.held.pop(index, None)
                self._owned.discard(index)
        self._witnesses = {}

    def _versions(self) -> list[tuple[int, int]]:
        """An operator counts a write on the parameter, and a move on its local tensor."""
        return [
            (torch_private.version(e.parameter), torch_private.version(e.shards().parts[0]))
            for e in self.layout.entries
        ]

    def fetch(self, ahead: bool = False) -> None:
        """Gets a full buffer, or if it is asked for `ahead` of time, starts to. Collective."""
        try:
            if self.buffer is None and self.slots:
                self._request(ahead)
            if self.buffer is not None and not ahead and not self._whole_versions:
                self.exchange.wait(self._ticket)
                self._whole_versions = list(map(torch_private.version, self.buffer.tensors))
        except BaseException:
            self.release()
            raise

    def _request(self, ahead: bool) -> None:
        if not self.layout.entries:
            self.refresh()
        self.buffer, reserve, self.reserve = self.layout.allocate(), self.reserve, None
        gathered[id(self.buffer.bytes.untyped_storage())] = self
        self._shard_versions = self._versions()
        self._ticket = self.exchange.gather(self, self.buffer, reserve, ahead)

    def bind(self, receiver: Receiver) -> None:
        """Registers the whole parameters. Their gradients will go to `receiver`."""
        if self.buffer is None:
            return
        entries = self.layout.entries
        with torch.inference_mode(False), torch.enable_grad():
            wholes = _Bind.apply(self.layout, self.buffer, receiver, *map(_input, entries))  # type: ignore[no-untyped-call]
            self._is_bound = True
            for whole, entry in zip(wholes, entries, strict=True):
                value = _as_dtensor(whole, entry)
                for slot in entry.slots:
                    slot.cover(id(self), value)

    def unbind(self) -> None:
        if self._is_bound:
            self._is_bound = False
            for slot in self.slots:
                slot.uncover(id(self))
            self._keep_writes()

    @torch.no_grad()
    def _keep_writes(self) -> None:
        """Copies to the shards what was written in place to the whole parameters."""
        assert self.buffer is not None
        for i, (entry, whole) in enumerate(
            zip(self.layout.entries, self.buffer.tensors, strict=True)
        ):
            if (version := torch_private.version(whole)) != self._whole_versions[i]:
                self._whole_versions[i] = version
                if torch_private.version(entry.parameter) == self._shard_versions[i][0]:
                    for box, view in entry.shards().boxes():
                        new = whole[box.slices].to(view.device)
                        # Elements that were only cast, not written, keep their precision.
                        view.copy_(torch.where(new == view.to(new.dtype), view, new))

    def release(self, neighbours: int | None = None, recycle: bool = False) -> None:
        """Goes back to the shards, keeping a reserve among `neighbours` if that is given.

        Only a pass may `recycle` the memory, since it frees what is left over when it ends.
        """
        self.unbind()
        if self.buffer is not None:
            gathered.pop(id(self.buffer.bytes.untyped_storage()), None)
            if neighbours is not None:
                self.reserve = Reserve(self.layout, self.buffer, neighbours)
            if recycle:
                self.buffer.recycle()
        self.buffer, self._ticket, self._whole_versions = None, None, []
        self.is_kept = False
        self.uncalled.clear()

    def check_layout(self, layout: Layout | None) -> None:
        if layout is not self.layout:
            raise MismatchError(
                f"the parameters of {self.title} were converted or replaced between a forward "
                "and its backward; run the forward again"
            )

    def prepared(self, gradients: Gradients) -> Gradients:
        """Whole gradients in the form in which they are reduced."""
        entries = self.layout.entries
        return {
            index: g.detach().to_dense().to(entries[index].reduce_dtype).resolve_conj()
            for index, g in gradients.items()
        }

    def hold(self, gradients: Gradients) -> None:
        """Adds to the whole gradients. Autograd may have given the same tensors to others."""
        for index, gradient in self.prepared(gradients).items():
            if index in self._owned:
                self.held[index].add_(gradient)
            elif index in self.held:
                self.held[index] = self.held[index] + gradient
                self._owned.add(index)
            elif self.syncs_gradients:
                self.held[index] = gradient
            else:
                self.held[index] = gradient.clone()
                self._owned.add(index)

    def expect_zero_grad(self) -> None:
        """Ties the held gradients to `.grad`, so that they go if it is cleared before a forward.

        After an exception a program may retry or start afresh, and an optimizer doesn't tell us.
        """
        with torch.inference_mode(False):
            for index in self.held:
                parameter = self.layout.entries[index].parameter
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                self._witnesses[index] = parameter.grad, torch_private.version(parameter.grad)

    def take_gradients(self) -> Gradients:
        self._witnesses = {}
        taken, self.held, self._owned = dict(sorted(self.held.items())), {}, set()
        return taken


def _input(entry: Entry) -> torch.Tensor:
    """The shard, or a stand-in if it has hooks, which autograd would call with no gradient."""
    if entry.parameter.requires_grad and torch_private.has_gradient_hooks(entry.parameter):
        return torch.empty(0, device="cpu", requires_grad=True)
    return entry.parameter


def _as_dtensor(whole: torch.Tensor, entry: Entry) -> torch.Tensor:
    if (parallel := entry.slots[0].parallel) is None:
        return whole
    from torch.distributed.tensor import DTensor

    shape = entry.parameter.shape
    result = DTensor.from_local(whole, *parallel, shape=shape, stride=row_major_strides(shape))
    torch_private.mark_as_parameter(result)
    return result
