"""The oracle for training: an unsharded copy that runs every rank's batch itself."""

import copy

import torch
import torch.distributed as dist
from torch import nn

import anyshard as ash
from tests.support.jobs import DEVICE, select_device


class Block(nn.Module):
    def __init__(self, width=5):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 7), nn.Linear(7, width)

    def mlp(self, x):
        return self.down(self.up(self.norm(x)).tanh())

    def forward(self, x):
        return x + self.mlp(x)


class Net(nn.Module):
    """No size divides by the number of ranks, and some shards are empty."""

    def __init__(self, block=Block, depth=3):
        super().__init__()
        self.first = nn.Linear(5, 5)
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.last = nn.Linear(5, 1)

    def forward(self, x, path=None, call=lambda block, x: block(x)):
        x = self.first(x)
        for index in range(len(self.blocks)) if path is None else path:
            x = call(self.blocks[index], x)
        return self.last(x)


def batch(rank, step=0, device=DEVICE):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return torch.randn(2, 3, 5, generator=generator).to(device)


def squared(model, rank, step):
    return model(batch(rank, step)).square().mean()


def shard(model, root=True, **options):
    for module in [*getattr(model, "blocks", ()), *[model] * root]:
        ash.fully_shard(module, **options)
    return model


def pair(make=Net, sharder=shard, **options):
    """A sharded model and its unsharded copy, both on DEVICE."""
    select_device(dist.get_rank() if dist.is_initialized() else 0)
    torch.manual_seed(0)
    reference = make().to(DEVICE)
    model = copy.deepcopy(reference)
    sharder(model, **options)
    return model, reference


def is_dtensor_mode():
    return ash.fully_shard.__kwdefaults__["as_dtensor"]


def is_whole(module):
    return not hasattr(next(module.parameters()), "full_tensor")


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu()


def assert_same(model, reference, of=lambda p: p, **tolerance):
    ours, theirs = ({name: of(p) for name, p in m.named_parameters()} for m in (model, reference))
    ours = ash.full_state_dict(ours, rank=None)  # which also compares replicas
    theirs = {name: None if value is None else whole(value) for name, value in theirs.items()}
    assert [(k, v is None) for k, v in ours.items()] == [(k, v is None) for k, v in theirs.items()]
    torch.testing.assert_close(ours, theirs, **tolerance)


def assert_same_gradients(model, reference, **tolerance):
    assert_same(model, reference, lambda p: p.grad, **tolerance)


def backward(model, rank, step, loss):
    """`loss` may also run backwards of its own."""
    (value := loss(model, rank, step)).backward()
    return value.detach().cpu()


def reference_backward(reference, step, loss, size=None):
    size = size or dist.get_world_size()
    values = [backward(reference, rank, step, loss) for rank in range(size)]
    for parameter in reference.parameters():
        if parameter.grad is not None:
            parameter.grad /= size
    return values


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01)


def train(model, reference, loss=squared, steps=3, optimizer=sgd, place=None, **tolerance):
    """Checks losses, gradients and weights. `place` is this rank's batch, and their number."""
    rank, size = place or (dist.get_rank(), dist.get_world_size())
    optimizers = [optimizer(m.parameters()) for m in (model, reference)]
    for step in range(steps):
        for each in optimizers:
            each.zero_grad()
        value = backward(model, rank, step, loss)
        expected = reference_backward(reference, step, loss, size)[rank]
        torch.testing.assert_close(value, expected, **tolerance)
        if step in (0, steps - 1):
            assert_same_gradients(model, reference, **tolerance)
        for each in optimizers:
            each.step()
    assert_same(model, reference, **tolerance)
