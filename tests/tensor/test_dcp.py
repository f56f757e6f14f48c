"""ShardedTensors in PyTorch's checkpoints, and FSDP2's idioms for full state dicts."""

import copy
import inspect
import subprocess
import sys
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import tensor as theirs
from torch.distributed.checkpoint import state_dict as api
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import distribute_tensor
from torch.distributed.tensor.placement_types import _MaskPartial, _StridedShard

import anyshard as ash
from tests.support.jobs import DEVICE, on_devices, on_ranks
from tests.support.tensors import ramp, world_mesh
from tests.support.training import Net, assert_same, pair, shard, squared, train, whole

two_ranks = on_devices(2, transports=["auto"])
both_modes = pytest.mark.parametrize("as_dtensor", [False, True])


def test_placements_equal_pytorchs_of_the_same_meaning():
    pairs = [
        (ash.Replicate(), theirs.Replicate()),
        *((ash.Shard(dim), theirs.Shard(dim)) for dim in (0, 1, -1)),
        *((ash.Partial(op), theirs.Partial(op)) for op in ("sum", "avg", "max")),
    ]
    for i, (ours, _) in enumerate(pairs):
        for j, (_, other) in enumerate(pairs):
            assert (ours == other) is (other == ours) is ((ours,) == (other,)) is (i == j)
            assert (ours != other) is (other != ours) is (i != j)
            assert (ours in {other}) is (other in {ours}) is (other in [ours]) is (i == j)
    only_ours = [ash.Flat(), ash.Shard(0, multiple_of=2), ash.Shard(0, sizes=[1, 2])]
    only_theirs = [_StridedShard(0, split_factor=2), _MaskPartial(), theirs.Partial("product")]
    for ours in [*only_ours, ash.Shard(0, sections=[2, 2])]:
        assert all(ours != other and other != ours for _, other in pairs)
        assert ours == copy.copy(ours) and ours != ash.Shard(0)
    for other in [*only_theirs, 0, None]:
        assert all(ours != other and other != ours for ours, _ in pairs)


def shardings(size):
    line, grid = world_mesh(device=DEVICE), world_mesh((size // 2, 2), device=DEVICE)
    boxes = [(0, (0, 0), (2, 6)), (1, (2, 0), (3, 2)), (0, (2, 2), (3, 4)), (1, (0, 0), (2, 6))]
    placements = [ash.Shard(0), ash.Flat(), ash.Shard(1, sections=[1, 3, 2]), ash.Replicate()]
    return [
        *(ash.Sharding(line, [placement]) for placement in placements),
        ash.Sharding(line, [ash.Shard(0, sizes=[5] + [0] * (size - 1))]),
        ash.Sharding.from_boxes(boxes, line),
        ash.Sharding(grid, [ash.Replicate(), ash.Shard(1)]),
        ash.Sharding(ash.DeviceMesh(DEVICE, [1]), [ash.Shard(0)]),
    ]


def odd_tensors(size, shift=0, fill=lambda x: x):
    """Tensors in every kind of sharding, which `shift` deals out differently, and their values."""
    kinds, line = shardings(size), world_mesh(device=DEVICE)
    layouts = {f"t{i}": (ramp(5, 6) + i, kinds[i - shift]) for i in range(len(kinds))}
    layouts["scalar"] = ramp(), ash.Sharding(line, [ash.Flat() if shift else ash.Replicate()])
    layouts["empty"] = ramp(0, 3), ash.Sharding(line, [ash.Shard(shift % 2)])
    state = {k: sliced(fill(x), s) for k, (x, s) in layouts.items()}
    return state, {key: x for key, (x, _) in layouts.items()}


def sliced(full, where, *placements):
    return ash.distribute_tensor(full, where, placements or None, src_data_rank=None)


def every_way(rank, tmp_path, size):
    state, values = odd_tensors(size)
    dcp.save(state, checkpoint_id=tmp_path / "ours")
    dcp_to_torch_save(tmp_path / "ours", tmp_path / f"{rank}.pt")
    torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), values)

    mesh = init_device_mesh(DEVICE, (size,))
    blank(as_dtensor=True)  # it has a DTensor with no dims, for which PyTorch's staging is mended
    dtensors = {
        key: distribute_tensor(x * 0, mesh, [theirs.Shard(0) if x.ndim else theirs.Replicate()])
        for key, x in values.items()
    }
    dcp.load(dtensors, checkpoint_id=tmp_path / "ours")
    staged = dcp.FileSystemWriter(tmp_path / "theirs").stage(dtensors)
    for x in dtensors.values():
        x.zero_()
    dcp.save(staged, checkpoint_id=tmp_path / "theirs")
    writer = dcp.FileSystemWriter(tmp_path / "blocking")
    for options in ({"checkpoint_id": tmp_path / "staged"}, {"storage_writer": writer}):
        state, _ = odd_tensors(size)
        future = dcp.async_save(state, **options)
        for x in state.values():
            x.zero_()
        future.result()
    for shift, name in enumerate(["ours", "theirs", "staged", "blocking"], 1):
        target, _ = odd_tensors(size, shift, torch.zeros_like)
        dcp.load(target, checkpoint_id=tmp_path / name)
        torch.testing.assert_close(ash.full_state_dict(target, rank=None), values)


@two_ranks
def test_any_sharding_is_saved_and_loaded(rank, tmp_path):
    every_way(rank, tmp_path, 2)


@pytest.mark.integration
@on_ranks(4, transports=["auto"])
def test_any_sharding_is_saved_and_loaded_on_a_hybrid_mesh(rank, tmp_path):
    every_way(rank, tmp_path, 4)


@on_ranks(2, transports=["auto"])
def test_what_cannot_be_saved_says_what_to_use(rank, tmp_path):
    mesh = world_mesh()
    dcp.save({"x": ramp(4)}, checkpoint_id=tmp_path / "whole")
    terms = {"x": ash.ShardedTensor.from_local(ramp(4), mesh, [ash.Partial()])}
    for call, name in ((dcp.save, "terms"), (dcp.load, "whole")):
        with pytest.raises(dcp.CheckpointException, match="redistribute"):
            call(terms, checkpoint_id=tmp_path / name)
    fused = {"x": sliced(ramp(4), mesh, ash.Shard(0, sections=[2, 2]))}
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path / "hf"), save_distributed=True)
    with pytest.raises(dcp.CheckpointException, match=r"anyshard\.export"):
        dcp.save(fused, storage_writer=writer)

    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    model = ash.fully_shard(GPT2LMHeadModel(config), mesh=mesh)
    with pytest.raises(ash.AnyshardError, match=r"anyshard\.export"):
        safetensors.torch.save_file(model.state_dict(), tmp_path / "file")
    if rank == 0:
        with pytest.raises(ash.AnyshardError, match=r"anyshard\.export"):
            model.save_pretrained(tmp_path / "model")
    assert not list(tmp_path.glob("model/*.safetensors"))


class Scaled(Net):
    def __init__(self):
        super().__init__(depth=1)
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("offset", torch.rand(1))

    def forward(self, x):
        return super().forward(x) * self.scale + self.offset.to(x.device)


def blank(as_dtensor, device=DEVICE, **options):
    torch.manual_seed(1)
    with torch.device(device):
        return shard(Scaled(), as_dtensor=as_dtensor, **options)


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)


def step(model, optimizer, ranks, number):
    optimizer.zero_grad()
    (sum(squared(model, rank, number) for rank in ranks) / len(ranks)).backward()
    optimizer.step()
    optimizer.zero_grad()


def on_cpu(state):
    if isinstance(state, dict):
        return {key: on_cpu(value) for key, value in state.items()}
    assert type(state) is torch.Tensor
    return state.cpu()


@both_modes
@two_ranks
def test_training_resumes_through_pytorchs_state_dict_calls(rank, tmp_path, as_dtensor):
    model, reference = pair(Scaled, as_dtensor=as_dtensor)
    optimizer, dense = adam(model), adam(reference)
    step(model, optimizer, [rank], 0)
    step(reference, dense, [0, 1], 0)
    weights, moments = copy.deepcopy(api.get_state_dict(reference, dense))
    step(reference, dense, [0, 1], 1)

    def check_resumed(load, device=DEVICE):
        fresh = blank(as_dtensor, device)
        resumed = load(fresh)
        assert all(type(p) is type(model.scale) for p in fresh.parameters())
        step(fresh, resumed, [rank], 1)
        assert_same(fresh, reference)

    for offload in (False, True):
        options = api.StateDictOptions(full_state_dict=True, cpu_offload=offload)
        full = api.get_state_dict(model, optimizer, options=options)
        if offload and rank:
            assert full == ({}, {})
        else:
            torch.testing.assert_close(on_cpu(full[0]), on_cpu(weights))
            torch.testing.assert_close(on_cpu(full[1]["state"]), on_cpu(moments["state"]))

    def from_full(fresh, broadcast):
        options = api.StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
        given = ({}, {}) if broadcast and rank else copy.deepcopy((weights, moments))
        api.set_model_state_dict(fresh, given[0], options=options)
        api.set_optimizer_state_dict(fresh, resumed := adam(fresh), given[1], options=options)
        return resumed

    for device, broadcast in ((DEVICE, True), ("meta", True), (DEVICE, False), ("meta", False)):
        check_resumed(lambda fresh, broadcast=broadcast: from_full(fresh, broadcast), device)

    def from_shards(fresh):
        state = dict(zip("mo", api.get_state_dict(fresh, resumed := adam(fresh)), strict=True))
        dcp.load(state, checkpoint_id=tmp_path)
        api.set_state_dict(fresh, resumed, model_state_dict=state["m"], optim_state_dict=state["o"])
        return resumed

    dcp.save(
        dict(zip("mo", api.get_state_dict(model, optimizer), strict=True)), checkpoint_id=tmp_path
    )
    check_resumed(from_shards)


@on_ranks(2, transports=["auto"])
def test_a_full_state_dict_is_cut_as_it_arrives_and_must_fit(rank):
    model, reference = pair(Scaled)
    options = api.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    events, broadcast, copy_ = [], dist.broadcast, torch.Tensor.copy_
    with (
        mock.patch.object(
            dist, "broadcast", lambda *a, **k: (events.append("b"), broadcast(*a, **k))
        ),
        mock.patch.object(ash.ShardedTensor, "copy_", lambda *a: (events.append("c"), copy_(*a))),
    ):
        api.set_model_state_dict(model, {} if rank else reference.state_dict(), options=options)
    assert "bc" * 10 in "".join(events)
    wrong = reference.state_dict() | {"first.weight": torch.ones(1, 5)}
    with pytest.raises(ash.AnyshardError, match=r"'first\.weight' has shape \(1, 5\)"):
        api.set_model_state_dict(model, {} if rank else wrong, options=options)


@both_modes
@on_ranks(2, transports=["auto"])
def test_loops_over_parameters_load_and_gather(rank, as_dtensor):
    for mesh in (None, world_mesh((1, 2), ("a", "b"), DEVICE), init_device_mesh(DEVICE, (2,))):
        _, reference = pair(Scaled)
        model = blank(as_dtensor, "meta", mesh=mesh)
        state, slots = reference.state_dict(), dict(model.named_parameters())
        for name, p in slots.items():
            state[name] = nn.Parameter(
                distribute_tensor(state[name].clone(), p.device_mesh, p.placements)
            )
        model.load_state_dict(state, assign=True)
        train(model, reference, steps=1)
        for (name, p), expected in zip(
            model.named_parameters(), reference.parameters(), strict=True
        ):
            assert p.placements[-1] == (theirs.Shard(0) if p.ndim else theirs.Replicate()), name
            torch.testing.assert_close(p.full_tensor().cpu(), whole(expected))
    ours = distribute_tensor(ramp(3), world_mesh(device=DEVICE), [theirs.Shard(0)])
    assert type(ours) is theirs.DTensor and ours.full_tensor().tolist() == [1, 2, 3]
    assert "src_data_rank" in inspect.signature(distribute_tensor).parameters


@on_ranks(2, transports=["auto"])
def test_a_tensors_placements_keep_the_order_of_its_axes(rank):
    sharding = ash.Sharding(world_mesh((2, 1)), [ash.Shard(0), ash.Shard(0)], order=(1, 0))
    x = sliced(ramp(4), sharding)
    assert x.placements == sharding.placements == copy.deepcopy(x.placements)
    assert distribute_tensor(ramp(4), x.device_mesh, x.placements).sharding == sharding


LATE_IMPORTS = """
import sys, torch, anyshard as ash
x = ash.distribute_tensor(torch.ones(2), ash.init_device_mesh("cpu", (1,)), [ash.Shard(0)])
assert "torch.distributed.tensor" not in sys.modules
from torch.distributed.checkpoint import state_dict as api
from torch.distributed.tensor import distribute_tensor
assert type(distribute_tensor(torch.ones(2), x.device_mesh, x.placements)) is ash.ShardedTensor
model, options = torch.nn.ParameterList([x]), api.StateDictOptions(full_state_dict=True)
assert type(api.get_model_state_dict(model, options=options)["0"]) is torch.Tensor
"""


@pytest.mark.integration
def test_pytorchs_modules_may_be_imported_after_ours():
    subprocess.run([sys.executable, "-c", LATE_IMPORTS], check=True)
