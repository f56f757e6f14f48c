"""Modules with load hooks, and the old files that need them."""

import torch
from torch import nn

from tests.support.stateful import linear
from tests.support.tensors import ramp


def with_hook(seed, hook):
    model = nn.Sequential(linear(seed), linear(seed + 1), nn.BatchNorm1d(3))
    model.calls = []
    model[1].register_load_state_dict_pre_hook(
        lambda _, state, prefix, *rest: model.calls.append(hook(state, prefix))
    )
    return model


def divide(state, prefix):
    state[f"{prefix}weight"] = state[f"{prefix}weight"] / 100


def rename(state, prefix):
    state["1.weight"] = state.pop("1.kernel")


def join(state, prefix):
    state[f"{prefix}weight"] = torch.cat([state.pop(f"{prefix}top"), state.pop(f"{prefix}rest")])


def shrink(state, prefix):
    state[f"{prefix}weight"] = state[f"{prefix}weight"][:3] * state.pop(f"{prefix}scale")


def old_file(hook):
    state, weight = dict(with_hook(7, divide).state_dict()), torch.full((3, 3), 50.0) + ramp(3)
    del state["1.weight"]
    return state | {
        rename: {"1.kernel": weight},
        join: {"1.top": weight[:1].clone(), "1.rest": weight[1:].clone()},
        shrink: {"1.weight": ramp(5, 3), "1.scale": 0.5},
    }.get(hook, {"1.weight": weight})
