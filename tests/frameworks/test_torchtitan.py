"""torchtitan's debug Llama, sharded, scored and clipped by torchtitan's own functions.

Its Trainer and its attention kernels need a GPU, so the loop is ours and attention is PyTorch's.
"""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, distribute_tensor
from torchtitan.components.checkpointer.base import ModelWrapper
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.components.optimizer import default_adamw
from torchtitan.config import CompileConfig, ParallelismConfig, TrainingConfig
from torchtitan.distributed import ParallelDims, utils
from torchtitan.distributed.activation_checkpoint import SelectiveAC
from torchtitan.distributed.full_dtensor import parallelize_inputs
from torchtitan.models.common.attention import ScaledDotProductAttention
from torchtitan.models.llama3 import model_registry

import anyshard as ash
from tests.frameworks.loops import MAX_NORM, check_loop, steps_with_checkpoint
from tests.frameworks.models import ADAM, tokens
from tests.frameworks.ranks import (
    RANKS,
    check_engine,
    is_sharded_run,
    mean_over_ranks,
    own_rows,
    whole_state,
)


def debug_model(parallelism):
    spec = model_registry("debugmodel")
    for layer in spec.model.layers:
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    spec.model.update_from_config(config=SimpleNamespace(parallelism=parallelism))
    return spec


def initialised(model):
    torch.manual_seed(0)
    model.to_empty(device="cpu")
    with torch.no_grad():
        model.init_weights()
    return model


def build(backend, folder):
    """The model, and its `ParallelDims` if it is sharded."""
    parallelism = ParallelismConfig(spmd_backend=backend if is_sharded_run() else "partial_dtensor")
    utils.set_spmd_backend(parallelism.spmd_backend)
    spec = debug_model(parallelism)
    plain = initialised(spec.model.build())
    if not is_sharded_run():
        return plain, None

    dims = ParallelDims.from_config(parallelism, RANKS)
    with mock.patch("torchtitan.distributed.parallel_dims.device_type", "cpu"):
        dims.build_mesh()
    with torch.device("meta"):
        model = spec.model.build()
    spec.parallelize_fn(
        model,
        parallel_dims=dims,
        training=TrainingConfig(mixed_precision_param="float32"),
        parallelism=parallelism,
        compile_config=CompileConfig(),
        ac_config=SelectiveAC.Config(),
        dump_folder=str(folder),
    )
    with torch.no_grad():
        for shard, full in zip(initialised(model).parameters(), plain.parameters(), strict=True):
            shard.copy_(distribute_tensor(full, shard.device_mesh, shard.placements))
    return model, dims


def train(backend, is_ours, folder, resume):
    model, dims = build(backend, folder)
    entropy = CrossEntropyLoss.Config(global_vocab_size=model.config.vocab_size)
    score = ChunkedLossWrapper.Config(num_chunks=2, loss_fn=entropy).build()
    score.set_lm_head(model.lm_head)
    model._skip_lm_head = True
    optimizer = default_adamw(**ADAM).build(model_parts=[model])

    figures, saved = [], {"model": ModelWrapper(model), "optimizer": optimizer}
    save, load = (partial(f, saved, checkpoint_id=folder / "step") for f in (dcp.save, dcp.load))
    if is_ours:
        save, load = (
            partial(ash.save, saved, folder / "step"),
            partial(ash.load, folder / "step", saved),
        )
    for step in steps_with_checkpoint(resume, save, load):
        batch = tokens(step)
        inputs, labels = own_rows(batch), own_rows(batch.roll(-1, 1))
        rows = len(inputs)
        if backend == "full_dtensor" and dims:
            inputs, labels, _ = parallelize_inputs(dims, inputs, labels, {})
        with utils.get_spmd_context(parallel_dims=dims)():
            loss, _ = score(model(inputs), labels, torch.tensor(batch.numel()))
            loss.backward()
        norm = utils.clip_grad_norm_(list(model.parameters()), MAX_NORM, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        # Each rank's loss is its share of the whole, which is why gradients must not be divided.
        share = loss.to_local() if isinstance(loss, DTensor) else loss
        figures.append((mean_over_ranks(share) * len(batch) / rows, norm.item()))

    check_engine(model)
    state = whole_state(model)
    if not is_sharded_run() or torch.distributed.get_rank() == 0:
        torch.save(state, folder / "final")
    return figures


@pytest.mark.parametrize(
    ("backend", "with_our_checkpoints"),
    [
        ("spmd_types", False),
        ("full_dtensor", False),
        ("partial_dtensor", False),
        ("partial_dtensor", True),
    ],
)
def test_it_trains_with_the_unsharded_gradient_norm_and_resumes(
    tmp_path, backend, with_our_checkpoints
):
    check_loop(partial(train, backend, with_our_checkpoints), tmp_path, read=torch.load)
