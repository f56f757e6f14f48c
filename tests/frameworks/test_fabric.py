"""Lightning Fabric's ModelParallelStrategy."""

from functools import partial

import pytest
import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning_fabric.strategies import ModelParallelStrategy
from torch.distributed.tensor import DTensor

from tests.frameworks.loops import MAX_NORM, check_loop, loss_on, steps_with_checkpoint
from tests.frameworks.models import ADAM, llama, shard
from tests.frameworks.ranks import (
    RANKS,
    check_engine,
    is_sharded_run,
    mean_over_ranks,
    whole,
    whole_state,
)


def launched_fabric(distributed_checkpoint):
    if not is_sharded_run():
        return Fabric(accelerator="cpu", plugins=[LightningEnvironment()])
    strategy = ModelParallelStrategy(
        lambda model, mesh: shard(model, mesh=mesh["data_parallel"]),
        data_parallel_size=RANKS,
        tensor_parallel_size=1,
        save_distributed_checkpoint=distributed_checkpoint,
    )
    fabric = Fabric(
        accelerator="cpu", strategy=strategy, devices=RANKS, plugins=[TorchElasticEnvironment()]
    )
    fabric.launch()
    return fabric


def train(distributed_checkpoint, folder, resume):
    fabric = launched_fabric(distributed_checkpoint)
    model = fabric.setup_module(llama())
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), **ADAM))

    figures, where = [], (folder / "checkpoint", {"model": model, "optimizer": optimizer})
    save, load = partial(fabric.save, *where), partial(fabric.load, *where)
    for step in steps_with_checkpoint(resume, save, load):
        for seed in (2 * step, 2 * step + 1):
            with fabric.no_backward_sync(model, enabled=seed == 2 * step):
                fabric.backward(loss := loss_on(model, seed))
            if is_sharded_run():
                is_reduced = isinstance(model.module.lm_head.weight.grad, DTensor)
                assert is_reduced == (seed == 2 * step + 1)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        figures.append((mean_over_ranks(loss), whole(norm).item()))

    check_engine(model.module)
    model.module.save_pretrained(folder / "final", state_dict=whole_state(model.module))
    return figures


@pytest.mark.parametrize("distributed_checkpoint", [False, True], ids=["full", "sharded"])
def test_it_accumulates_resumes_and_saves(tmp_path, distributed_checkpoint):
    check_loop(partial(train, distributed_checkpoint), tmp_path)
