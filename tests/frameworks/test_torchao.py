"""torchao's float8, NF4 and int8 weights give what they give under FSDP2, and can be stored."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module
from torchao.float8 import (
    Float8LinearConfig,
    convert_to_float8_training,
    precompute_float8_dynamic_scale_for_fsdp,
)
from torchao.float8.float8_tensor_parallel import Float8ColwiseParallel, Float8RowwiseParallel
from torchao.prototype.quantized_training import int8_weight_only_quantized_training
from torchao.quantization import quantize_
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

import anyshard as ash
from anyshard.integrations.fsdp2_private import ORIGINALS
from anyshard.move.program import Program
from tests.frameworks.models import llama
from tests.frameworks.ranks import sharded
from tests.support.jobs import run_on_shared_job
from tests.support.manual import BLOCK, ROOT

FSDP2 = ORIGINALS["fully_shard"]
WAYS = {"patched": partial(ash.fully_shard, as_dtensor=True), "default": ash.fully_shard}
FLOAT8 = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
WIDTH = 64


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


def built(kind, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(Block(), Block())
    if kind == "float8":
        convert_to_float8_training(model, config=FLOAT8)
    elif kind == "int8":
        quantize_(model, int8_weight_only_quantized_training())
    elif kind == "nf4":
        for linear in (each for each in model.modules() if isinstance(each, nn.Linear)):
            linear.weight = nn.Parameter(to_nf4(linear.weight.detach(), 16, 16), False)
    return model


def shard(way, model, **options):
    options.setdefault("mesh", init_device_mesh("cpu", (dist.get_world_size(),)))
    for module in (*model, model):
        way(module, **options)
    return model


def adamw(model):
    return torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], 1e-2, eps=1e-3, weight_decay=0
    )


def loss_on(model, seed):
    x = torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(seed))
    return model(x).float().square().mean()


def take_steps(model, optimizer, steps, rank=None):
    losses, rank = [], dist.get_rank() if rank is None else rank
    for step in steps:
        torch.manual_seed(step)  # for int8's stochastic rounding
        losses.append(loss := loss_on(model, 10 * step + rank))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step:
            precompute_float8_dynamic_scale_for_fsdp(model)
    return torch.stack(losses).detach()


def train_beside_fsdp2(kind, way, is_mixed):
    policy = torch.distributed.fsdp.MixedPrecisionPolicy(
        torch.bfloat16 if is_mixed else torch.float32, torch.float32
    )
    models = [shard(each, built(kind), mp_policy=policy) for each in (WAYS[way], FSDP2)]
    ours, theirs = (take_steps(model, adamw(model), range(4)) for model in models)
    torch.testing.assert_close(ours, theirs)
    assert ours[-1] < ours[0]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("kind", "is_mixed"),
    [("float8", False), ("float8", True), ("nf4", False), ("int8", False), ("int8", True)],
)
def test_it_trains_as_under_fsdp2(kind, way, is_mixed):
    sharded(train_beside_fsdp2, kind, way, is_mixed)


def bytes_of_a_forward(kind):
    policy = ash.MixedPrecisionPolicy(torch.bfloat16)
    model, received, run = shard(WAYS["patched"], built(kind), mp_policy=policy), [], Program.run

    def counting(*args, **kwargs):
        received.append((traffic := run(*args, **kwargs)).bytes_received)
        return traffic

    with mock.patch.object(Program, "run", counting):
        loss = loss_on(model, 0)
    loss.backward()
    return sum(received)


def test_a_float8_gather_moves_half_of_bfloat16s_bytes():
    float8, plain = (sharded(bytes_of_a_forward, kind)[0] for kind in ("float8", "plain"))
    assert plain - float8 == 2 * WIDTH * 2 * WIDTH * 2 // 2 and float8 < 0.51 * plain


def buffers_outlive_their_forward(kind):
    model, storages = shard(WAYS["patched"], built(kind)), []

    def note(block, _):
        buffer = block._anyshard_unit.gathered.buffer
        storages.append(torch.multiprocessing.reductions.StorageWeakRef(buffer.storage))

    for block in model:
        block.register_forward_pre_hook(note)
    loss = loss_on(model, 0)
    alive = [not storage.expired() for storage in storages]
    loss.backward()
    return alive


@pytest.mark.parametrize("kind", ["float8", "nf4", "int8"])
def test_autograd_keeps_no_gathered_weight(kind):
    assert sharded(buffers_outlive_their_forward, kind)[0] == [False, False]


def resume(rank, kind, way, folder):
    model = shard(WAYS[way], built(kind), mp_policy=ash.MixedPrecisionPolicy(torch.float32))
    state = {"model": model, "optimizer": adamw(model)}
    take_steps(*state.values(), range(3))
    ash.save(state, folder / "run")
    ash.export(model, folder / "exported")
    before, expected = loss_on(model, 99), take_steps(*state.values(), range(3, 6))
    other = shard(WAYS[way], built(kind, 1), mp_policy=ash.MixedPrecisionPolicy(torch.float32))
    for target in (state, {"model": other, "optimizer": adamw(other)}):
        ash.load(folder / "run", target)
        assert torch.equal(take_steps(*target.values(), range(3, 6)), expected)
    return before.item()


def open_at_another_size(rank, kind, folder):
    model = shard(
        WAYS["patched"], built(kind, 2), mp_policy=ash.MixedPrecisionPolicy(torch.float32)
    )
    ash.load(folder / "run", {"model": model, "optimizer": adamw(model)})
    return loss_on(model, 99).item()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["float8", "nf4", "int8"])
def test_a_resume_is_exact_and_an_export_has_the_values(kind, way, tmp_path):
    loss, _ = run_on_shared_job(2, "auto", resume, kind, way, tmp_path)
    assert run_on_shared_job(4, "auto", open_at_another_size, kind, tmp_path) == [loss] * 4
    ash.load(tmp_path / "run", {"model": (whole := built(kind, 3))})
    assert loss_on(whole, 99).item() == pytest.approx(loss, rel=1e-5)
    dense = built("float8" if kind == "float8" else "plain", 4)
    dense.load_state_dict(load_file(tmp_path / "exported" / "model.safetensors"))
    assert loss_on(dense, 99).item() == pytest.approx(loss, rel=1e-5)


def test_dense_weights_cannot_fill_quantised_ones(tmp_path):
    ash.save(dense := built("plain"), tmp_path)
    with pytest.raises(ash.MismatchError, match=r"0\.up\.weight\.quantized_data"):
        ash.load(tmp_path, built("nf4"))
    with pytest.raises(TypeError, match="and then quantise it"):
        ash.transfer(dense, built("nf4"))


def train_with_tensor_parallelism(rank, is_compiled):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    losses = []
    for way in (WAYS["patched"], FSDP2):
        for block in (model := built("float8")):
            styles = {"up": Float8ColwiseParallel(), "down": Float8RowwiseParallel()}
            parallelize_module(block, mesh["tp"], styles)
            if is_compiled:
                block.compile(backend="aot_eager")
        shard(way, model, mesh=mesh["dp"])
        losses.append(take_steps(model, adamw(model), range(3), rank // 2))
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_float8_over_tensor_parallelism(is_compiled):
    run_on_shared_job(4, "auto", train_with_tensor_parallelism, is_compiled)


def train_as_a_pipeline(rank):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    index, gradients = rank // 2, []
    for way in (WAYS["patched"], FSDP2):
        stage = shard(way, nn.Sequential(built("float8")[index]), mesh=mesh["dp"])
        part = PipelineStage(stage, index, 2, torch.device("cpu"), group=mesh.get_group("pp"))
        schedule, optimizer = Schedule1F1B(part, 2, nn.functional.mse_loss), adamw(stage)
        x = torch.randn(32, WIDTH, generator=torch.Generator().manual_seed(rank % 2))
        for _ in range(3):
            optimizer.zero_grad()
            schedule.step(*[x] * (index == 0), target=x if index else None)
            optimizer.step()
        gradients.append([p.grad.full_tensor() for p in stage.parameters()])
    torch.testing.assert_close(*gradients)


def test_float8_in_a_pipeline():
    run_on_shared_job(4, "auto", train_as_a_pipeline)


def run_the_example():
    ((_, code),) = BLOCK.findall((ROOT / "docs/low-precision.md").read_text())
    exec(code, {"model": (model := llama())})
    return type(model.model.layers[0].mlp.up_proj.weight._local_tensor).__name__


def test_the_manuals_example():
    assert sharded(run_the_example)[0] == "WeightWithDynamicFloat8CastTensor"
