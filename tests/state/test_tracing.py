"""Tracing a function to boxes, against running it."""

import pytest
import torch

from anyshard.rules import View
from anyshard.state import tracing
from anyshard.state.strided_views import UntraceableError
from tests.support.tensors import ramp

TRACEABLE = [
    lambda x: x[1],
    lambda x: x[1, 2, 3],
    lambda x: x[:, 1:5:2, None],
    lambda x: x.permute(2, 0, 1).contiguous()[1:],
    lambda x: torch.stack(x.unbind(1)[::-1], -1),
    lambda x: torch.cat(x.chunk(3, dim=1)[::-1], dim=2).mT,
    lambda x: x.view(4, 2, 3, 8).transpose(1, 2).reshape(4, 6, 8),
    lambda x: x.unflatten(2, (2, 2, 2)).transpose(3, 4).contiguous().view(4, 6, 8)[0].t(),
    lambda x: x[:1].squeeze(0).unsqueeze(-1).to(torch.float64),
    lambda x: x[:, :0],
    lambda x: x[:2].to(torch.float16).contiguous().data,
]
UNTRACEABLE = [
    lambda x: x * 2,
    lambda x: x.flatten(1),
    lambda x: x.view(4, 2, 3, 8),
    lambda x: x.view(6, 4, 8),
    lambda x: x.transpose(0, 1).reshape(4, 6, 8),
    lambda x: x[:1].expand(2, 6, 8),
    lambda x: x[:, [0, 3]],
    lambda x: x.view(torch.int32),
    lambda x: x.to(torch.int8),
    lambda x: x.diagonal(0, 0, 1),
    lambda x: x.mul_(2),
    lambda x: x.bfloat16().float(),
    lambda x: (setattr(x, "data", x.data.transpose(0, 1).contiguous()), x)[1],
    lambda x: torch.cat([x, x.new_zeros(1, 6, 8)]),
]


def trace(function):
    return function(tracing.trace(View.of("x", (4, 6, 8)), torch.float32)).boxes()


@pytest.mark.parametrize("function", TRACEABLE)
def test_boxes_give_what_the_function_gives(function):
    x, view = ramp(4, 6, 8), trace(function)
    out = torch.zeros(view.shape)
    for _, (source, target, dims) in view.box_maps:
        order = sorted(range(x.ndim), key=dims.__getitem__)
        out[target.slices] += x[source.slices].permute(order).reshape(target.sizes)
    assert torch.equal(out, function(x).float())


@pytest.mark.parametrize("function", UNTRACEABLE)
def test_what_boxes_cannot_express_is_refused(function):
    with pytest.raises(UntraceableError):
        trace(function)
