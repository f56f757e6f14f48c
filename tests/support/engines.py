"""A small engine with a loader, as weight sync meets them."""

import itertools
from contextlib import contextmanager

import torch
from torch import nn

import anyshard as ash
from tests.support.tensors import bits

SHAPES = {"a": (8, 6), "b": (8, 6), "c": (6,), "s": (), "none": (0, 3)}


class Engine(nn.Module):
    """Its loader gives each weight to `steps[name](engine, weight)`, and then calls `last`."""

    def __init__(self, steps, device="cpu"):
        super().__init__()
        self.steps, self._calls = steps, itertools.count()  # a count that a pull can't see
        self.x = nn.Parameter(torch.full((16, 6), 7.0, device=device))
        self.y = nn.Parameter(torch.full((6, 8), 7.0, device=device, dtype=torch.bfloat16))
        self.register_buffer("z", torch.full((6,), 7.0, device=device))
        self.register_buffer("hidden", torch.full((6,), 7.0, device=device), persistent=False)
        self.other = torch.zeros(6, device=device)

    @property
    def calls(self):
        return int(repr(self._calls).removeprefix("count(")[:-1])

    @torch.no_grad()
    def load_weights(self, weights):
        next(self._calls)
        for name, weight in weights:
            self.steps.get(name, lambda *_: None)(self, weight)
        self.steps.get("last", lambda _: None)(self)

    def values(self):
        return [bits(t.detach().cpu()) for t in (self.x, self.y, self.z, self.hidden, self.other)]


@contextmanager
def ends(**options):
    with (
        ash.Publisher("tcp://127.0.0.1:0", **options) as pub,
        ash.Subscriber(pub.address, **options) as sub,
    ):
        yield pub, sub


def weights(seed, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    return {
        key: torch.randn(shape, generator=generator).to(device) for key, shape in SHAPES.items()
    }


def top(engine, weight):
    engine.x.data[:4].copy_(weight.narrow(0, 4, 4))
