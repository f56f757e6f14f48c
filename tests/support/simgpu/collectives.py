"""What each collective sends where, and what it makes of what it receives."""

import functools
from typing import NamedTuple

import torch
from torch.distributed import ReduceOp

_COMBINE = {
    int(ReduceOp.SUM): torch.add,
    int(ReduceOp.AVG): torch.add,
    int(ReduceOp.PRODUCT): torch.mul,
    int(ReduceOp.MIN): torch.minimum,
    int(ReduceOp.MAX): torch.maximum,
}
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64)


class Operation(NamedTuple):
    name: str
    inputs: list[torch.Tensor]  # host views of the device's memory
    outputs: list[torch.Tensor]
    argument: int  # a root, a peer, or a kind of reduction

    @property
    def is_pairwise(self):
        return self.name in ("send", "recv")

    @property
    def reduces(self):
        return self.name in ("all_reduce", "reduce_scatter")

    @property
    def label(self):
        """Equal on the ranks that take part."""
        if self.is_pairwise:
            return "send/recv"
        dtype = f", {self.inputs[0].dtype}" if self.reduces else ""
        return f"{self.name}({self.argument}{dtype})"


def flat(tensor):
    """In the order of memory, as NCCL sees it."""
    return tensor.as_strided((tensor.numel(),), (1,))


def raw(tensor):
    return flat(tensor).view(torch.uint8)


def nbytes(tensors):
    return sum(tensor.nbytes for tensor in tensors)


def check(operation, size):
    """Raises what PyTorch would at the launch."""
    name, inputs, outputs, argument = operation
    for tensor in (*inputs, *outputs):
        if not (tensor.is_floating_point() or tensor.dtype in _INTEGERS):
            raise TypeError(f"Input tensor data type is not supported for NCCL: {tensor.dtype}")
    if operation.reduces and argument not in _COMBINE:
        raise ValueError("This reduction can't be used with NCCL")
    if name in ("all_gather", "reduce_scatter"):
        own, whole = (inputs, outputs) if name == "all_gather" else (outputs, inputs)
        if own[0].dtype != whole[0].dtype:
            raise TypeError("output tensor must have the same type as input tensor")
        if len(whole) == 1 and nbytes(whole) != size * nbytes(own):
            raise ValueError(f"the whole of {name} must be world_size times the size of a part")


def routes(operation, size):
    """The tensors to send and those to receive, each with its peer."""
    name, inputs, outputs, peer = operation

    def for_each_rank(tensors):
        if len(tensors) == 1:
            tensors = flat(tensors[0]).view(size, tensors[0].numel() // size)
        return list(enumerate(tensors))

    def with_all(tensors):
        return [(rank, tensor) for tensor in tensors for rank in range(size)]

    def with_peer(tensors):
        return [(peer, tensor) for tensor in tensors]

    if name == "broadcast":
        return [pair for pair in with_all(inputs) if pair[0] != peer], with_peer(outputs)
    sends, receives = {
        "all_gather": (with_all, for_each_rank),
        "all_reduce": (with_all, with_all),
        "all_to_all": (for_each_rank, for_each_rank),
        "gather": (with_peer, for_each_rank),
        "recv": (with_peer, with_peer),
        "reduce_scatter": (for_each_rank, with_all),
        "scatter": (for_each_rank, with_peer),
        "send": (with_peer, with_peer),
    }[name]
    return sends(inputs), receives(outputs)


def reduce(terms, kind):
    """Rounds to the terms' dtype after every step, so a sum overflows as NCCL's does.

    NCCL averages floats by scaling each term before the sum, and integers by dividing after it.
    """
    dtype, size = terms[0].dtype, len(terms)
    is_average = kind == int(ReduceOp.AVG)
    if is_average and dtype.is_floating_point:
        terms = [term * torch.tensor(1 / size, dtype=dtype) for term in terms]
    total = functools.reduce(_COMBINE[kind], terms)
    if is_average and not dtype.is_floating_point:
        return total.div(size, rounding_mode="trunc")
    return total


def run(operations, links, size, end_early=None):
    """Moves the data of one collective, or of a batch of sends and receives.

    It writes nothing, and returns each output with the values that it is due. It may give
    those to `end_early` first: see `Links.exchange`.
    """
    sends, receives = [], []
    for operation in operations:
        outgoing, incoming = routes(operation, size)
        sends += outgoing
        receives += incoming
    arrived = [torch.empty(target.numel(), dtype=target.dtype) for _, target in receives]
    results = [(target, values) for (_, target), values in zip(receives, arrived, strict=True)]
    links.exchange(
        operations[0].label,
        [(peer, raw(source).numpy()) for peer, source in sends],
        [(peer, raw(values).numpy()) for (peer, _), values in zip(receives, arrived, strict=True)],
        end_early and functools.partial(end_early, results),
    )
    if operations[0].reduces:
        return [(operations[0].outputs[0], reduce(arrived, operations[0].argument))]
    return results
