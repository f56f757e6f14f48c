import logging
import math
import random
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import device_mesh as theirs
from torch.distributed import tensor as dt
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel

import anyshard as ash
from anyshard import Flat, Replicate, Shard, ShardedTensor
from anyshard.move import bulk, program
from anyshard.rules import Ignore, Stack
from anyshard.runtime import memory, segments
from tests.support import oracle
from tests.support.jobs import Job, on_ranks
from tests.support.tensors import assert_holds, from_oracle, ramp, random_moves, sliced, world_mesh


def tied_model(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    return model


@on_ranks(2)
def test_a_state_dict_is_planned_once(rank):
    mesh = world_mesh()
    with mock.patch.object(program, "schedule", wraps=program.schedule) as planner:
        for step in range(3):
            src = {
                "layers": [{"w": sliced(ramp(4, 6) * step * i, mesh, Shard(0))} for i in range(9)]
            }
            dst = {f"layers.{i}.w": sliced(torch.ones(4, 6), mesh, Shard(1)) for i in range(9)}
            assert ash.transfer(src, into=dst) == (9 * 24, 9 * 24)
            assert torch.equal(
                dst["layers.8.w"].to_local(), (ramp(4, 6) * step * 8).chunk(2, 1)[rank]
            )
    assert planner.call_count == 1


@on_ranks(3)
def test_many_small_tensors_of_few_shapes(rank):
    """These are copied by address, unless a strided one is among them."""
    rng = random.Random(0)
    kinds = [torch.float32, torch.bfloat16, torch.int16, torch.float64]
    with mock.patch.object(bulk, "_copy", wraps=bulk._copy) as by_address:
        for trial in range(25):
            shape, src, dst = oracle.random_move(rng, 3, partial=False)
            fulls = [(np.arange(math.prod(shape)) % 150 + i).reshape(shape) for i in range(40)]
            old, new = rng.choice(kinds), rng.choice(kinds)
            sources = {f"w.{i}": from_oracle(full, src, old) for i, full in enumerate(fulls)}
            for is_strided in (False, True):
                targets = {
                    f"w.{i}": from_oracle(full * 0 - 1, dst, new, strided=is_strided and i == trial)
                    for i, full in enumerate(fulls)
                }
                ash.transfer(sources, into=targets)
                for target, full in zip(targets.values(), fulls, strict=True):
                    assert_holds(target, full)
            stacked = np.stack(fulls, axis=-1)
            whole = from_oracle(stacked * 0, ash.Sharding(world_mesh(), [Shard(0)]), new)
            ash.transfer(sources, into={"w": whole}, rules=[Stack("w.{i}", "w", dim=-1)])
            assert_holds(whole, stacked)
    assert by_address.call_count > 25


@on_ranks(2)
def test_a_cast_that_shrinks_is_made_before_sending(rank):
    mesh = world_mesh()
    for old, new in ((torch.float64, torch.bfloat16), (torch.int16, torch.float32)):
        out = torch.zeros(8, dtype=new)
        work = ash.transfer(sliced(ramp(8, dtype=old), mesh, Shard(0)), into=out, async_op=True)
        assert work.wait().bytes_sent == 4 * 2 and torch.equal(out, ramp(8, dtype=new))


@on_ranks(3)
def test_keys_are_the_union_of_the_ranks(rank):
    own = {f"stage{rank}": ramp(3) + rank, "step": 7}
    wanted = {f"stage{(rank + 1) % 3}": torch.zeros(3)} if rank else None
    ash.transfer(own, into=wanted)
    assert not rank or torch.equal(*wanted.values(), ramp(3) + (rank + 1) % 3)
    whole = ash.full_state_dict({"model": own}, rank=2)
    expected = {f"stage{r}": (ramp(3) + r).tolist() for r in range(3)} | {"step": 7}
    assert (
        whole == {}
        if rank != 2
        else {k: torch.as_tensor(v).tolist() for k, v in whole["model"].items()} == expected
    )


@on_ranks(2)
def test_modules_ties_and_buffers(rank):
    source, target = tied_model(0), tied_model(1 + rank)
    source[1].running_mean.fill_(5 + rank)
    ash.transfer(source, into=target)
    assert torch.equal(target[2].weight, source[0].weight) and target[1].running_mean[0] == 5
    whole = ash.full_state_dict(source, rank=None)
    assert list(whole) == list(source.state_dict()) and whole["0.weight"] is whole["2.weight"]
    assert whole["1.running_mean"][0] == 5 and not whole["0.weight"].requires_grad
    del whole["0.weight"]  # as in a file that stores a tied tensor once
    ash.transfer(whole if rank == 1 else {}, into=(target := tied_model(3)))
    assert torch.equal(target[0].weight, source[0].weight)


@on_ranks(2)
def test_a_tied_target_takes_untied_sources_only_if_they_are_equal(rank):
    mesh, tied = ash.init_device_mesh("cpu", (2,)), torch.zeros(4)
    source = {key: ash.distribute_tensor(torch.ones(4), mesh, [ash.Shard(0)]) for key in "ab"}
    ash.transfer(source, into={"a": tied, "b": tied})
    source["a"] += 1
    with pytest.raises(ash.MismatchError, match="'a' and 'b' are one tied tensor"):
        ash.transfer(source, into={"a": tied, "b": tied})
    assert tied.eq(1).all()
    ash.transfer(source, into={"a": tied, "b": tied}, rules=[Ignore("b")])
    assert tied.eq(2).all()


class Counted(nn.Linear):
    def get_extra_state(self):
        return {"calls": 3}


@on_ranks(1)
def test_modules_with_extra_state_and_hooks(rank):
    source, target = Counted(2, 2), Counted(2, 2)
    ash.transfer(source, into=target)
    assert torch.equal(target.weight, source.weight)
    target.register_state_dict_post_hook(lambda m, state, *_: state.update(bias=m.bias.half()))
    with pytest.raises(ValueError, match="'bias' is a copy that a state_dict hook made"):
        ash.transfer(source, into=target)
    with pytest.raises(TypeError, match="read only once"):
        ash.full_state_dict(source.named_parameters())


@on_ranks(2, transports=["auto"])
def test_any_exception_before_a_move_reaches_every_rank_and_keeps_them_in_step(rank):
    x = sliced(ramp(4), world_mesh(), Shard(0))
    broken = mock.patch.object(memory, "empty", side_effect=MemoryError("no room"))
    with (
        broken if rank else nullcontext(),
        pytest.raises((MemoryError, ash.PeerError), match="no room"),
    ):
        x.full_tensor()
    assert torch.equal(x.full_tensor(), ramp(4))
    groups = [dist.new_group([0, 1]) for _ in range(2)]
    with pytest.raises(ash.MismatchError, match="group - rank 0"):
        ash.transfer(x, into=x, group=groups[rank])


@on_ranks(2, transports=["auto"])
def test_dtensors_whose_order_is_ambiguous_are_refused(rank):
    for mesh in (theirs.DeviceMesh("cpu", [1, 0]), ash.DeviceMesh("cpu", [1, 0]).to_torch()):
        d = dt.distribute_tensor(ramp(4), mesh, [dt.Shard(0)])
        if dist.get_process_group_ranks(mesh.get_group()) == [1, 0]:
            assert torch.equal(ash.full_state_dict(d, rank=None), ramp(4))
        else:
            with pytest.raises(ash.AnyshardError, match="no one order"):
                ash.full_state_dict(d)


@on_ranks(2)
def test_sources_and_targets_may_share_memory(rank):
    mesh = world_mesh()
    a, b = (sliced(ramp(4, 4) * i, mesh, Shard(i - 1)) for i in (1, 2))
    ash.transfer({"a": a, "b": b}, into={"a": b, "b": a}, max_buffer_bytes=256)
    assert torch.equal(a.full_tensor(), ramp(4, 4) * 2) and torch.equal(b.full_tensor(), ramp(4, 4))
    big = ramp(1000) * (rank + 1)
    ash.transfer(big if rank == 1 else None, into=big, max_buffer_bytes=64)
    assert torch.equal(big, ramp(1000) * 2)
    with pytest.raises(ValueError, match="shares memory with a target"):
        ash.transfer(big[:-1], into=big[1:], max_buffer_bytes=64)


@on_ranks(2, transports=["auto"])
def test_autograd_sees_the_write(rank):
    weight = torch.ones(2, requires_grad=True)
    loss = (weight * weight).sum()
    ash.transfer(ramp(2), into=weight)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@on_ranks(4)
def test_groups(rank):
    mesh = world_mesh((2, 2), ("dp", "tp"))
    row = mesh.get_local_rank("dp")
    x = sliced(ramp(6) + row, mesh["tp"], Shard(0))
    for group in (mesh["tp"], mesh.get_group("tp"), mesh["tp"].to_torch()):
        ash.transfer(x, into=(out := torch.zeros(6)), group=group)
        assert torch.equal(out, ramp(6) + row)
    if rank == 2:
        ash.transfer(ramp(6), into=out, group=ash.LOCAL)
        assert torch.equal(out, ramp(6))
        with pytest.raises(ash.MismatchError, match="group lacks rank 3"):
            ash.transfer(x, into=out, group=ash.LOCAL)
    # Over the whole job, each row's own mesh serves its own target...
    ash.transfer(x, into=(y := sliced(torch.zeros(6), mesh["tp"], Flat([0, 1]))))
    assert torch.equal(y.full_tensor(), ramp(6) + row)
    # ...and rows are replicas where they serve one target.
    with pytest.raises(ash.MismatchError, match="replicas differ"):
        ash.full_state_dict(x)
    assert torch.equal(ash.full_state_dict(sliced(ramp(6), mesh["tp"], Shard(0)), None), ramp(6))


@on_ranks(2)
def test_disagreements_are_shown_on_every_rank_before_any_write(rank):
    mesh = world_mesh()

    def state(value, shape=(4, 4), dtype=torch.float32, placement=Shard(0), **more):  # noqa: B008
        first = sliced(torch.full((2,), value), mesh, Shard(0))
        return {
            "a": first,
            "w": sliced(torch.full(shape, value, dtype=dtype), mesh, placement),
            **more,
        }

    ash.transfer(state(1.0), into=state(0.0))  # rank 0 keeps to this cached plan
    odd = [
        (
            {"shape": (6, 4)},
            r"'w' in the target differs.*rank 0: float32 \(4, 4\).*rank 1: float32 \(6, 4\)",
        ),
        ({"dtype": torch.float64}, "rank 0: float32.*rank 1: float64"),
        ({"placement": Shard(1)}, r"rank 0.*Shard\(0\).*rank 1.*Shard\(1\)"),
        ({"weight": torch.zeros(1)}, "'weight', a target on rank 1, has no source"),
        ({"step": 3}, "'step' in the target is of type int"),
        ({"x": torch.zeros(1).expand(3)}, "'x' has elements that share memory"),
        ({"x": torch.zeros(1, device="meta")}, "'x' is on the meta device"),
        ({"x": torch.zeros(1).to_sparse()}, "'x' must be a dense"),
    ]
    for change, text in odd:
        target = state(0.0, **(change if rank else {}))
        with pytest.raises(ash.AnyshardError, match=text):
            ash.transfer(state(1.0), into=target)
        assert not target["a"].to_local().any()
    attempts = [
        (
            lambda: ash.transfer(state(1.0), into=state(0.0, (4, 5))),
            r"\(4, 4\) in the source.*\(4, 5\)",
        ),
        (
            lambda: ash.transfer(state(1.0), into=None if rank else state(0.0)),
            "rank 1 did not pass",
        ),
        (
            lambda: ash.transfer({"p": ramp(2) * rank}, into={"p": ramp(2)}),
            "'p'.*rank 0 against rank 1",
        ),
        (lambda: ash.transfer({"bais": ramp(2)}, into={"bias": ramp(2)}), "is it 'bais'"),
        (lambda: ash.transfer(ramp(2).to("meta"), into=ramp(2)), "is on the meta device"),
        (lambda: ash.transfer(ramp(2).cfloat(), into=ramp(2)), "complex64 cannot be cast"),
        (lambda: ash.transfer({}, into={}, max_buffer_bytes=64 << rank), "rank 0: 64; rank 1: 128"),
        (lambda: state(1.0)["w"].redistribute(mesh, [Shard(rank)]), r"target - rank 0: \[Shard\(0"),
        (
            lambda: state(1.0)["w"].full_tensor() if rank else ash.transfer({}, {}),
            "different calls",
        ),
    ]
    for attempt, text in attempts:
        with pytest.raises(ash.AnyshardError, match=text):
            attempt()
    ash.transfer(state(1.0), into=(target := state(0.0)))
    assert target["w"].to_local().all()


@on_ranks(2, transports=["auto"])
def test_moves_show_in_the_profiler(rank):
    x = sliced(ramp(4), world_mesh(), Shard(0))
    with torch.profiler.profile() as profile:
        ash.transfer(x.full_tensor(), into=x)
    assert {"anyshard::reshard", "anyshard::transfer"} <= {e.name for e in profile.events()}


def staged_bytes(rank, cap):
    sizes, empty, create = [], memory.empty, segments.Segment.create
    mesh = world_mesh()
    full = ramp(300, 301)
    sources = sliced(full, mesh, Shard(1)), sliced(full, mesh, ash.Partial())
    target = sliced(torch.zeros_like(full), mesh, Shard(0, sections=[100, 200]))
    with (
        mock.patch.object(memory, "empty", lambda s, *a: sizes.append(s[0]) or empty(s, *a)),
        mock.patch.object(segments.Segment, "create", lambda n: sizes.append(n) or create(n)),
    ):
        for source in sources:
            ash.transfer(source, into=target, max_buffer_bytes=cap)
    assert torch.equal(target.full_tensor(), full)
    return sizes


@pytest.mark.parametrize("transport", ["auto", "c10d"])
def test_staging_stays_under_the_cap_for_a_larger_tensor(transport):
    with Job(3, transport) as job:
        for sizes in job.run(staged_bytes, 20_000):
            assert sizes and 2 * max(sizes) <= 20_000  # there are two slots


def transports_used(rank, sabotage=()):
    if rank in sabotage:
        mock.patch("os.memfd_create", side_effect=PermissionError).start()
    mesh = world_mesh()
    with mock.patch.object(logging.getLogger("anyshard"), "debug") as debug:
        sliced(ramp(16000), mesh, Shard(0)).full_tensor()
    random_moves(seed=3, count=20)
    return debug.call_args.args[-1]


def test_the_transport_is_chosen_pair_by_pair():
    with Job(2) as job:
        assert job.run(transports_used) == ["shared memory"] * 2
    with Job(2, "c10d") as job:
        assert job.run(transports_used) == ["gloo"] * 2
    with Job(3) as job:
        assert job.run(transports_used, sabotage=[2]) == ["gloo and shared memory"] * 2 + ["gloo"]


@on_ranks(4)
def test_dtensors_are_sources_and_targets_with_no_copy(rank):
    mesh, full = theirs.init_device_mesh("cpu", (2, 2)), ramp(5, 7)
    layouts = [
        [dt.Shard(0), dt.Shard(0)],
        [dt.Replicate(), dt.Shard(1)],
        [dt.Shard(1), dt.Shard(0)],
    ]
    for old in layouts:
        source = dt.distribute_tensor(full, mesh, old)
        ours = ShardedTensor.from_dtensor(source)
        back = ours.to_dtensor()
        assert back.placements == source.placements and back.device_mesh is mesh
        assert len({t.to_local().data_ptr() for t in (source, ours, back)}) == 1
        for new in layouts:
            ash.transfer(source, into=(target := dt.zeros(5, 7, device_mesh=mesh, placements=new)))
            assert torch.equal(target.full_tensor(), full)
            assert torch.equal(
                ash.reshard(source, ash.Sharding(mesh, new)).to_local(), target.to_local()
            )
    terms = dt.DTensor.from_local(full, mesh, [dt.Partial(), dt.Partial("avg")])
    assert torch.equal(ash.full_state_dict(terms, rank=None), 2 * full)
    with pytest.raises(ash.AnyshardError, match="redistribute"):
        sliced(full, mesh, Flat(), Replicate()).to_dtensor()
    with pytest.raises(ValueError, match="should hold"):
        ash.transfer(
            dt.DTensor.from_local(ramp(1 + rank), mesh, layouts[0], shape=(8,), stride=(1,)), None
        )


@on_ranks(2)
def test_gradients_cross_to_and_from_dtensors(rank):
    x = sliced(ramp(4, 4), world_mesh(), Shard(0)).requires_grad_()
    product = x.to_dtensor() @ x.to_dtensor()
    ash.reshard(product, ash.Sharding(x.device_mesh, [Flat()])).full_tensor().sum().backward()
    dense = ramp(4, 4).requires_grad_()
    (dense @ dense).sum().backward()
    assert torch.equal(x.grad.full_tensor(), dense.grad)


@pytest.mark.parametrize("width", [8, 6])
@on_ranks(4)
def test_strided_shards_of_fsdp_over_tensor_parallelism(rank, width):
    def build(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(5, width), nn.Linear(width, 5))

    mesh = theirs.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    styles = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    model = fully_shard(parallel.parallelize_module(build(0), mesh["tp"], styles), mesh=mesh["dp"])
    torch.testing.assert_close(
        ash.full_state_dict(model, None), build(0).state_dict(), rtol=0, atol=0
    )
    ash.transfer(build(1), into=model)
    torch.testing.assert_close(model(ramp(2, 5)), build(1)(ramp(2, 5)))
    model.reshard()
    weight = model[0].weight
    assert ShardedTensor.from_dtensor(weight).to_dtensor().placements == weight.placements
    assert ash.fingerprint(model) == ash.fingerprint(build(1))
