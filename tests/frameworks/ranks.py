"""Runs a function as a launcher would: on two ranks with the one line added, or alone."""

import os
import pickle
from unittest import mock

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

import anyshard as ash
from examples.accelerate_on_cpu import allow_fsdp_on_cpu
from tests.support.jobs import run_on_shared_job

RANKS = 2


def _call_afresh(function, args, kwargs, variables):
    """Accelerate keeps its settings in the environment and in singletons."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    with mock.patch.dict(os.environ, variables):
        return function(*args, **kwargs)


def launcher_variables(rank):
    sizes = dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(RANKS))
    return dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)) | sizes


def _call_on_rank(rank, function, args, kwargs):
    allow_fsdp_on_cpu()
    with ash.patch_fsdp():
        return pickle.dumps(_call_afresh(function, args, kwargs, launcher_variables(rank)))


def sharded(function, *args, **kwargs):
    """What `function` returns on each rank."""
    results = run_on_shared_job(RANKS, "auto", _call_on_rank, function, args, kwargs)
    return list(map(pickle.loads, results))


def unsharded(function, *args, **kwargs):
    """What `function` returns in this process, which has no process group."""
    return _call_afresh(function, args, kwargs, {})


def is_sharded_run():
    return dist.is_initialized()


def own_rows(batch):
    """This rank's part of a batch: all of it in the unsharded run."""
    return batch.chunk(RANKS)[dist.get_rank()] if is_sharded_run() else batch


def mean_over_ranks(loss):
    if not is_sharded_run():
        return loss.item()
    dist.all_reduce(total := loss.detach().float().clone())
    return total.item() / RANKS


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def whole_state(model):
    return {name: whole(tensor) for name, tensor in model.state_dict().items()}


def check_engine(model):
    """In the sharded run, checks that anyshard has every unit, and that matrices are split."""
    if not is_sharded_run():
        return
    units = [module for module in model.modules() if isinstance(module, FSDPModule)]
    assert len(units) > 2 and all(isinstance(unit, ash.FSDPModule) for unit in units)
    for unit in units:
        unit.reshard()
    matrices = {n: p for n, p in model.named_parameters() if p.ndim == 2 and p.is_floating_point()}
    assert matrices
    for name, matrix in matrices.items():
        assert isinstance(matrix, DTensor) and matrix.to_local().numel() < matrix.numel(), name


def assert_same(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance / 10)


def assert_same_weights(actual, expected, tolerance=1e-4):
    """Compares each tensor as a whole, since an optimizer magnifies rounding in a few elements."""
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].shape == tensor.shape, name
        error = (actual[name] - tensor).norm() / tensor.norm()
        assert error <= tolerance, f"{name} is off by {error:.2g}"
