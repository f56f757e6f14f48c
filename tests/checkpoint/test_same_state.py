"""Replicas, buffers, schedules and ties come back as they were, or the call says why not."""

import os
import types
from contextlib import chdir

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.optim import lr_scheduler

import anyshard as ash
from anyshard.checkpoint.convert import Conversion
from anyshard.formats.detect import open_checkpoint
from anyshard.rules import Ignore, Rename
from tests.support.jobs import DEVICE, on_devices, on_ranks
from tests.support.tensors import ramp, sliced, world_mesh

AUTO = ("auto",)
SAVES = [ash.save, ash.async_save, ash.export]


@on_devices(2, transports=AUTO)
def test_replicas_that_differ_are_never_saved(rank, tmp_path):
    mesh = ash.init_device_mesh(DEVICE, (2,))
    full = ramp(600, 1000).to(DEVICE)
    nudged = full.clone()
    nudged[599, 999] += rank
    boxes = [((0,), torch.full((2,), float(rank), device=DEVICE))]
    boxes.append(((2 + rank,), torch.ones(1, device=DEVICE)))
    for x in [
        sliced(torch.full_like(full, rank), mesh, ash.Replicate()),
        sliced(nudged, mesh, ash.Replicate()),
        ash.ShardedTensor.from_local_shards(boxes, (4,)),
    ]:
        for save in SAVES:
            with pytest.raises(ash.MismatchError, match=r"replicas differ.*\n +'x' .*0 against"):
                save({"fine": sliced(full, mesh, ash.Replicate()), "x": x}, tmp_path / "c")
    assert not os.listdir(tmp_path)
    dist.barrier()
    ash.save({"x": sliced(full, mesh, ash.Replicate())}, tmp_path / "c")


@on_ranks(4, transports=AUTO)
def test_replicas_on_a_hybrid_mesh_are_compared_shard_by_shard(rank, tmp_path):
    from torch.distributed import tensor as theirs

    mesh = theirs.init_device_mesh("cpu", (2, 2))
    x = theirs.distribute_tensor(ramp(3, 2), mesh, [theirs.Replicate(), theirs.Shard(0)])
    ash.save({"x": x}, tmp_path)
    x.to_local().add_(rank == 3)
    with pytest.raises(ash.MismatchError, match=r"'x' at \[2:3, 0:2\] - rank 1 against rank 3"):
        ash.save({"x": x}, tmp_path)
    assert ash.load(tmp_path)["x"].equal(ramp(3, 2))


def counting(count):
    model = nn.Linear(2, 2)
    nn.init.ones_(model.weight), nn.init.ones_(model.bias)
    model.register_buffer("count", torch.tensor([count]))
    model.register_buffer("alias", model.count)
    return model


@on_devices(2, transports=AUTO)
def test_each_rank_gets_its_own_buffers_back(rank, tmp_path):
    path, own = tmp_path / "host0/c", rank + 1
    ash.async_save({"model": ash.fully_shard(counting(own)), "step": 1}, path).result()
    with torch.device("meta"):
        on_meta = counting(0)
    hooked = counting(0)
    hooked.register_load_state_dict_pre_hook(lambda *_: None)
    for model in (ash.fully_shard(counting(0)), on_meta, hooked):
        assert set(ash.load(path, into={"model": model})) == {"model", "step"}
        assert model.count.item() == model.alias.item() == own
    assert ash.load(path)["model"]["count"] == own
    ash.load(path, into={"net": (model := counting(0))}, rules=[Rename("model.*", "net.*")])
    assert model.count == own
    same = sliced(torch.tensor([0]), world_mesh(), ash.Replicate())
    ash.load(path, into={"model": {"count": same}}, strict=False)
    assert same.to_local() == 1
    ash.load(path, into={"model": (model := counting(0))}, group=ash.LOCAL)
    assert model.count == 1
    if rank == 0:
        Conversion(open_checkpoint(path), (), None).to_ours(str(tmp_path / "copy"), 1 << 20, int)
    dist.barrier()
    assert ash.load(tmp_path / "copy")["model"]["count"] == own
    (home := tmp_path / f"host{rank}").mkdir(exist_ok=True)
    with chdir(home):  # so that rank 1 can't read the checkpoint
        ash.load("/proc/self/cwd/c", into={"model": (model := counting(0))})
    assert model.count == own
    ash.save([counting(own)], path)
    assert ash.load(path, into=[counting(0)])[0].count == own


class Rotary(nn.Linear):
    def __init__(self, base=1.0):
        super().__init__(2, 2)
        self.register_buffer("angles", ramp(3) * base, persistent=False)


class Resettable(Rotary):
    def reset_parameters(self):
        super().reset_parameters()
        if hasattr(self, "angles"):
            self.angles.copy_(ramp(3))


def emptied(kind, wrap=lambda model: model, device="cpu"):
    with torch.device("meta"):
        model = nn.Sequential(kind())
    return wrap(model).to_empty(device=device)


@on_devices(2, transports=AUTO)
def test_to_empty_leaves_no_garbage_in_a_sharded_models_buffers(rank, tmp_path):
    ash.export(ash.fully_shard(nn.Sequential(Rotary())), tmp_path)
    ash.load(tmp_path, into=(model := emptied(Resettable, ash.fully_shard, DEVICE)))
    assert model[0].angles.cpu().equal(ramp(3))
    with pytest.raises(ValueError, match=r"(?s)to_empty.*0\.angles"):
        ash.load(tmp_path, into=(model := emptied(Rotary, ash.fully_shard, DEVICE)))
    model = emptied(Resettable, ash.fully_shard, DEVICE)
    model[0].angles.data.fill_(7)
    ash.load(tmp_path, into=model)
    assert model[0].angles.eq(7).all()
    model.to_empty(device=DEVICE, recurse=False)
    model._apply(lambda x: torch.empty_like(x, device=DEVICE) if x.is_meta else x)
    assert model[0].angles.eq(7).all()


def test_to_empty_leaves_no_garbage_in_a_plain_models_buffers(tmp_path):
    ash.save(source := nn.Sequential(Rotary()), tmp_path / "c")
    torch.save(source.state_dict(), tmp_path / "c.pt")
    for kind, file in [(Rotary, "c"), (Resettable, "c"), (Resettable, "c.pt")]:
        (model := emptied(kind))[0].angles.zero_()
        with pytest.raises(ValueError, match=r"(?s)to_empty.*materialize.*'0\.angles'"):
            ash.load(tmp_path / file, into=model)
        model[0].angles.copy_(ramp(3))
        before = torch.get_rng_state()
        ash.load(tmp_path / file, into=model)
        assert model[0].weight.equal(source[0].weight) and torch.get_rng_state().equal(before)
    ash.load(tmp_path / "c", into=(other := nn.Sequential(Resettable(base=2.0))))
    assert other[0].angles.equal(2 * ramp(3))


def test_garbage_is_found_in_a_buffer_of_any_size(tmp_path):
    def masked(fill):
        model = nn.Linear(2, 2, device="meta").to_empty(device="cpu")
        model.register_buffer("mask", torch.full((1, 1, 1100, 1100), fill).tril(), persistent=False)
        return model

    ash.save(masked(1.0), tmp_path)
    ash.load(tmp_path, into=masked(1.0))
    with pytest.raises(ValueError, match=r"(?s)to_empty.*'mask'"):
        ash.load(tmp_path, into=masked(0.0))


@on_ranks(2, transports=AUTO)
def test_four_bit_weights_never_meet_another_models_scales(rank, tmp_path):
    def quantised(scale):
        torch.manual_seed(0)
        model = nn.Linear(4, 4)
        model.weight.quant_state = types.SimpleNamespace(absmax=torch.full((2,), scale))
        return ash.fully_shard(model, mesh=world_mesh())

    ash.save({"model": quantised(1.0)}, tmp_path / "c")
    ash.load(tmp_path / "c", into={"model": quantised(1.0)})
    with pytest.raises(ash.MismatchError, match=r"(?s)other scales.*'model\.weight'"):
        ash.load(tmp_path / "c", into={"model": quantised(2.0)})
    ash.load(tmp_path / "c", into={"model": quantised(2.0)}, rules=[Ignore("*.weight")])
    with pytest.raises(ash.AnyshardError, match="'weight' would be exported without"):
        ash.export(quantised(1.0), tmp_path / "e")

    ash.transfer(quantised(1.0), quantised(1.0))
    for target in (quantised(2.0), nn.Linear(4, 4)):
        with pytest.raises(ash.MismatchError, match=r"(?s)without their scales.*'weight'"):
            ash.transfer(quantised(1.0), target)
    ash.transfer(quantised(1.0), {"bias": quantised(2.0).bias})


RATES = {"weight": 0.1, "bias": 0.001}
SCHEDULES = {
    "lambda": lambda optimizer, _: lr_scheduler.LambdaLR(optimizer, lambda n: 0.5**n),
    "cyclic": lambda optimizer, rates: lr_scheduler.CyclicLR(
        optimizer, rates, [3 * r for r in rates], 4
    ),
    "sequence": lambda optimizer, _: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 9)],
        [3],
    ),
}


def scheduled(names, schedule):
    model = nn.Linear(1, 1)
    groups = [{"params": [getattr(model, name)], "lr": RATES[name]} for name in names]
    optimizer = optim.SGD(groups, momentum=0.9)
    rates = [RATES[name] for name in names]
    return {"model": model, "optim": optimizer, "schedule": schedule(optimizer, rates)}


def next_rates(state, steps):
    for _ in range(steps):
        state["optim"].step(), state["schedule"].step()
    return [group["lr"] for group in state["optim"].param_groups]


@pytest.mark.parametrize("kind", SCHEDULES)
def test_a_schedule_follows_groups_that_are_in_another_order(kind, tmp_path):
    next_rates(old := scheduled(["weight", "bias"], SCHEDULES[kind]), 2)
    ash.save(old, tmp_path)
    new = scheduled(["bias", "weight"], SCHEDULES[kind])
    with pytest.raises(ash.MismatchError, match="load the scheduler in the same call"):
        ash.load(tmp_path, into={**new, "schedule": None})
    ash.load(tmp_path, into=new)
    assert next_rates(new, 3) == next_rates(old, 3)[::-1]


def test_a_schedule_with_lists_of_its_own_is_refused_in_another_order(tmp_path):
    def with_floors(optimizer, rates):
        (schedule := lr_scheduler.StepLR(optimizer, 1)).floors = rates
        return schedule

    ash.save(scheduled(["weight", "bias"], with_floors), tmp_path)
    ash.load(tmp_path, into=scheduled(["weight", "bias"], with_floors))
    with pytest.raises(ash.MismatchError, match=r"'schedule\.floors' may go by their positions"):
        ash.load(tmp_path, into=scheduled(["bias", "weight"], with_floors))


@on_ranks(2, transports=AUTO)
def test_matrices_that_differ_are_not_loaded_into_one(rank, tmp_path):
    model = nn.Sequential(nn.Linear(9, 8, False), nn.Linear(9, 8, False))
    model[1].weight = model[0].weight
    before = ash.fingerprint(ash.fully_shard(model, mesh=world_mesh()))
    other = ramp(8, 9)
    other[7, 8] = 0
    ash.save({"0.weight": ramp(8, 9), "1.weight": other}, tmp_path)
    for options in ({}, {"strict": False}, {"max_buffer_bytes": 1024}):
        with pytest.raises(ash.MismatchError, match=r"'0\.weight' and '1\.weight' are tied"):
            ash.load(tmp_path, into=model, **options)
    assert ash.fingerprint(model) == before
    ash.load(tmp_path, into=model, rules=[Ignore("0.weight")])
    assert model[0].weight.full_tensor().equal(other)
    ash.save({"0.weight": ramp(8, 9), "1.weight": ramp(8, 9)}, tmp_path)
    ash.load(tmp_path, into=model)
    assert model[0].weight.full_tensor().equal(ramp(8, 9))


def test_two_parameters_states_are_not_loaded_into_one(tmp_path):
    model = nn.Sequential(counting(0), counting(0))
    model(ramp(2)).sum().backward()
    (optimizer := optim.Adam(model.parameters(), lr=0.0)).step()
    ash.save({"model": model, "optim": optimizer}, tmp_path)
    model[1].weight = model[0].weight
    with pytest.raises(ash.MismatchError, match="tied in the target, but the optimizer"):
        ash.load(tmp_path, into={"model": model, "optim": optim.Adam(model.parameters())})


@on_ranks(2, transports=AUTO)
def test_errors_advise_only_what_helps(rank, tmp_path):
    ash.save({"x": (x := sliced(ramp(4), world_mesh(), ash.Shard(0)))}, tmp_path)
    for into in ({"x": ramp(3)}, {"x": ramp(3), "y": ramp(1)}):
        with pytest.raises(ash.MismatchError, match=r"(?s)saved shapes.*'x' has shape") as caught:
            ash.load(tmp_path, into=into)
        assert "strict" not in str(caught.value)
    ash.load(tmp_path, into={"x": ramp(3)}, rules=[Ignore("x")])
    for call in (*SAVES, lambda state, path, group: ash.load(path, state, group=group)):
        with pytest.raises(ash.MismatchError, match=f"lacks rank {1 - rank}.*group=") as caught:
            call({"x": x}, tmp_path, group=ash.LOCAL)
        assert "PerRank" not in str(caught.value)
