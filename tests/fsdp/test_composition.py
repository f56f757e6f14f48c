"""`fully_shard` beside PyTorch's other parallelisms and compilers, and as frameworks look at it."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed._composable import replicate as replicate_with_ddp
from torch.distributed._composable.replicate_with_fsdp import replicate as replicate_with_fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp._fully_shard._fsdp_state import _get_module_fsdp_state
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import anyshard as ash
from tests.support.jobs import DEVICE, Job, in_both_modes, on_ranks
from tests.support.training import (
    assert_same_gradients,
    backward,
    batch,
    is_whole,
    pair,
    reference_backward,
    squared,
    train,
)

AUTO = ["auto"]


@pytest.mark.parametrize("shape", [(1, 2, 1), (2, 1, 1), (1, 1, 2)], ids=str)
@in_both_modes(2, transports=AUTO, accelerator=False)
def test_axes_of_size_one(rank, shape):
    mesh = init_device_mesh(DEVICE, shape, mesh_dim_names=("replicas", "shards", "tp"))

    class Even(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(5, 8), nn.Linear(8, 5)

        def forward(self, x):
            return self.down(self.up(x).tanh())

    for axes in [("replicas", "shards"), ("shards",)][: 1 + (shape[0] == 1)]:

        def sharder(model, axes=axes):
            parallelize_module(
                model, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()}
            )
            ash.fully_shard(model, mesh=mesh[axes])

        place = (0, 1) if shape[2] == 2 else (rank, 2)
        train(*pair(Even, sharder), place=place)


@pytest.mark.parametrize("is_inside", [True, False])
@pytest.mark.parametrize(
    "replicate", [replicate_with_ddp, replicate_with_fsdp], ids=["ddp", "fsdp"]
)
@in_both_modes(2, transports=AUTO, accelerator=False)
def test_replicate_inside_and_outside(rank, replicate, is_inside):
    def sharder(model):
        ash.fully_shard(model.blocks[0])
        ash.fully_shard(model.blocks[1].up)
        (replicate if is_inside else ash.fully_shard)(model.blocks[1])
        (ash.fully_shard if is_inside else replicate)(model)

    model, reference = pair(sharder=sharder)
    train(model, reference)
    for each in (model, reference):
        each.zero_grad()
    for step in range(2):
        model.set_requires_gradient_sync(step == 1)
        backward(model, rank, step, squared)
        for other in range(2):
            (squared(reference, other, step) / 2).backward()
    assert_same_gradients(model, reference)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="replicate() leaves no mark on a parameter")
@in_both_modes(2, transports=AUTO, accelerator=False)
def test_a_tie_to_a_replicated_module_is_refused(rank):
    for has_own_unit in (False, True):
        model, _ = pair(sharder=lambda model: None)
        model.blocks[2].up.weight = model.blocks[0].up.weight
        replicate_with_fsdp(model.blocks[2])
        if has_own_unit:
            ash.fully_shard(model.blocks[0])
        with pytest.raises(ValueError, match=r"up\.weight' is tied to one that replicate"):
            ash.fully_shard(model)


@in_both_modes(2, transports=AUTO, accelerator=False)
def test_ddp_inside_and_outside(rank):
    model, reference = pair(sharder=lambda model: None)
    block = model.blocks[1]
    model.blocks[1] = nn.parallel.DistributedDataParallel(block)
    ash.fully_shard(model)
    backward(model, rank, 0, squared)
    reference_backward(reference, 0, squared)
    assert_same_gradients(block, reference.blocks[1])
    assert_same_gradients(model.first, reference.first)

    model, reference = pair(root=False)
    names = [name for name, _ in model.blocks.named_parameters("blocks")]
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
    outer = nn.parallel.DistributedDataParallel(model)
    backward(outer, rank, 0, squared)
    reference_backward(reference, 0, squared)
    assert_same_gradients(model, reference)


@in_both_modes(2, transports=AUTO, accelerator=False)
def test_the_state_that_frameworks_read(rank):
    policy = ash.MixedPrecisionPolicy(reduce_dtype=torch.float32)
    model, reference = pair(mp_policy=policy)
    model = copy.deepcopy(model)
    state = _get_module_fsdp_state(block := model.blocks[0])
    group, phases = state._fsdp_param_group, []
    assert state is block._get_fsdp_state() and state._mp_policy == policy
    assert group._reshard_after_forward and _get_module_fsdp_state(model.first) is None
    assert not model._get_fsdp_state()._fsdp_param_group._reshard_after_forward
    block.up.register_forward_hook(lambda *_: phases.append(group._training_state.name))
    block.up.register_full_backward_hook(lambda *_: phases.append(group._training_state.name))

    group.reshard_after_backward = False
    block.set_requires_gradient_sync(False)
    backward(model, rank, 0, squared)
    assert [*phases, group._training_state.name] == ["FORWARD", "PRE_BACKWARD", "IDLE"]
    assert group.is_unsharded
    group.reshard_after_backward = True
    block.set_requires_gradient_sync(True)
    group.post_backward()
    reference_backward(reference, 0, squared)
    assert_same_gradients(model, reference)
    assert not (group.is_unsharded or is_whole(block))
    with pytest.raises(AttributeError, match="has no '_mp_policy'"):
        state._mp_policy = None


@in_both_modes(2, transports=AUTO, accelerator=False)
def test_compiled_autograd_is_refused(rank):
    model, reference = pair()
    loss = squared(model, rank, 0)
    compiled = torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager"))
    with pytest.raises(NotImplementedError, match="compiled autograd"), compiled:
        loss.backward()
    torch._dynamo.reset()
    ash.barrier()
    model.zero_grad()
    train(model, reference)


@in_both_modes(2, transports=AUTO, accelerator=False)
def test_a_compiled_function_may_call_backward(rank):
    torch.compiler.reset()
    model, reference = pair()
    compiled = torch.compile(lambda x: model(x).square().mean().backward(), backend="eager")
    for step in range(3):
        with torch.compiler.set_stance("fail_on_recompile" if step == 2 else "default"):
            compiled(batch(rank, step))
        reference_backward(reference, step, squared)
        assert_same_gradients(model, reference)
        model.zero_grad(), reference.zero_grad()
    torch.compiler.reset()


def with_compiled_step(optimizer, **options):
    optimizer.step = torch.compile(optimizer.step, **options)
    return optimizer


@on_ranks(2, transports=["auto"])
def test_a_compiled_optimizer_steps_sharded_tensors(rank):
    def compiled(parameters):
        return with_compiled_step(torch.optim.Adam(parameters, 0.01), backend="eager")

    torch.compiler.reset()
    train(*pair(lambda: nn.Linear(5, 3)), optimizer=compiled)


def step_with_a_compiled_optimizer(rank):
    def compiled(parameters):
        return with_compiled_step(torch.optim.SGD(parameters, 0.1, foreach=False))

    train(*pair(lambda: nn.Linear(5, 3), as_dtensor=True), steps=1, optimizer=compiled)


@pytest.mark.integration
def test_a_compiled_optimizer_on_uneven_shards_is_launched_twice(tmp_path):
    # Inductor's probes of the CPU's vector instructions would take two thirds of the time.
    env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_VEC_ISA_OK": "0"}
    for _ in range(2):
        with Job(2, env=env) as job:
            job.run(step_with_a_compiled_optimizer)
