"""The host doesn't wait for an accelerator's collectives, so failures show afterwards."""

import contextlib
import os
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import anyshard as ash
from anyshard.move.transports.accelerator import Accelerator
from tests.support import simgpu
from tests.support.jobs import DEVICE, accelerator_job
from tests.support.tensors import ramp, sliced
from tests.support.training import assert_same, batch, pair, sgd, squared, train, whole

pytestmark = pytest.mark.accelerator


def die(*_):
    time.sleep(0.3)  # so that the others have launched theirs
    os.kill(os.getpid(), signal.SIGKILL)


def killed_in_mid_move(rank, folder, address):
    mesh = ash.init_device_mesh(None, (dist.get_world_size(),))
    x, weight = sliced(ramp(64, 64), mesh, ash.Shard(0)), torch.ones(2, requires_grad=True)
    x.redistribute(mesh, [ash.Shard(1)]).to_local().cpu()
    ash.save({"weight": weight}, path := f"{folder}/{rank}", group=ash.LOCAL)
    if rank == 1:
        mock.patch.object(Accelerator, "launch", die).start()
    garbage = x.redistribute(mesh, [ash.Shard(1)]).to_local()
    garbage.cpu()  # it ends, though the collective never would

    def refused():
        return pytest.raises(ash.PeerError, match=r"rank 1 died.* during reshard.*garbage")

    with refused():
        ash.full_state_dict({"x": garbage}, rank, group=ash.LOCAL)
    with refused():
        sgd([weight]).step()
    ash.barrier(ash.LOCAL)
    with refused():
        sgd([weight]).step()
    for keep in (ash.save, ash.async_save, ash.export):
        with refused():
            keep({"weight": garbage}, path, group=ash.LOCAL)
    if rank == 0:
        with ash.Publisher(address, group=ash.LOCAL) as publisher, refused():
            publisher.publish({"weight": garbage})
    ash.load(path, into={"weight": weight}, group=ash.LOCAL)
    sgd([weight]).step()
    ash.save({"weight": weight}, path, group=ash.LOCAL)
    return torch.ones(1, device=x.device).item()


@pytest.mark.parametrize("size", [2, 3])
def test_after_a_death_nothing_is_kept_and_the_accelerator_stays_usable(size, tmp_path, address):
    with accelerator_job(size) as job:
        job.start(killed_in_mid_move, tmp_path, address)
        assert set(job.finish(ranks=[0, 2][: size - 1], timeout=50)) == {1}


def killed_in_a_warm_step(rank, path):
    model, _ = pair()
    optimizer = sgd(model.parameters())
    with pytest.raises(ash.PeerError, match="rank 1 died"):
        for step in range(3):
            if (rank, step) == (1, 2):
                mock.patch.object(Accelerator, "reduce_scatter", die).start()
            squared(model, rank, step).backward()
            optimizer.step()
    with pytest.raises(ash.PeerError, match=r"saving is refused.*rank 1 died"):
        ash.save({"x": model.last.weight.to_local()}, path, group=ash.LOCAL)


def test_a_death_in_a_step_with_no_votes(tmp_path):
    with accelerator_job(2) as job:
        job.start(killed_in_a_warm_step, tmp_path)
        job.finish(ranks=[0], timeout=50)


def killed_with_gradients_at_stake(rank, path, how):
    """Each way has garbage outside the sharded parameters' own gradients."""
    offload = {"offload_policy": ash.CPUOffloadPolicy()} if how == "offload" else {}
    model, plain = pair(**offload)[0], torch.nn.Linear(5, 5).to(DEVICE)
    optimizer = sgd((model if offload else plain).parameters())
    for _ in range(2):
        model(plain(batch(rank))).sum().backward()
    if how == "hook":
        plain.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    loss = model(plain(batch(rank))).sum()
    if rank == 1:
        mock.patch.object(Accelerator, "reduce_scatter", die).start()
    with pytest.raises(ash.PeerError, match="rank 1 died"):
        loss.backward()
    ash.barrier(ash.LOCAL)
    with pytest.raises(ash.PeerError, match="rank 1 died"):
        if how == "hook":
            ash.save(plain, path, group=ash.LOCAL)
        optimizer.step()


@pytest.mark.parametrize("how", ["offload", "plain", "hook"])
def test_a_barrier_does_not_clear_an_abort(how, tmp_path):
    with accelerator_job(2) as job:
        job.start(killed_with_gradients_at_stake, tmp_path, how)
        job.finish(ranks=[0], timeout=50)


def late(rank, path):
    model, reference = pair()
    train(model, reference, steps=2)
    ash.save(model, path)
    if rank == 1:
        hook = model.blocks[0].register_forward_hook(lambda *_: hook.remove() or time.sleep(4))
    with (
        mock.patch.dict(os.environ, ANYSHARD_TIMEOUT="1"),
        pytest.raises(ash.PeerError, match="rank 1"),
    ):
        squared(model, rank, 0).backward()
    ash.barrier()
    with pytest.raises(ash.PeerError, match=r"saving is refused.*Load a checkpoint"):
        ash.save(model, path)
    ash.load(path, into=model)
    assert_same(model, reference)
    train(model, reference, steps=3)


def test_a_late_rank_is_named_and_training_goes_on_after_a_load(tmp_path):
    with accelerator_job(2) as job:
        job.run(late, tmp_path)


def late_in_clipping(rank, folder):
    model = pair()[0]
    state = {"model": model, "optimizer": (optimizer := sgd(model.parameters()))}
    squared(model, rank, 0).backward()
    optimizer.step()
    ash.save(state, good := f"{folder}/good")
    ash.save({"seen": torch.zeros(1)}, other := f"{folder}/other")
    launch = Accelerator.all_reduce
    with (
        mock.patch.dict(os.environ, ANYSHARD_TIMEOUT="1"),
        mock.patch.object(Accelerator, "all_reduce", lambda *a: (time.sleep(4 * rank), launch(*a))),
        contextlib.suppress(ash.PeerError),  # the late rank learns of it at once
    ):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    torch.accelerator.synchronize()
    ash.barrier()
    ash.load(other, {"seen": torch.zeros(1)})
    with pytest.raises(ash.PeerError, match="saving is refused"):
        ash.save({k: v.clone() for k, v in model.state_dict().items()}, f"{folder}/bad")
    ash.load(good, {"model": model}, strict=False)
    with pytest.raises(ash.PeerError, match="saving is refused"):
        ash.save(state, f"{folder}/bad")
    optimizer.zero_grad()
    with pytest.raises(ash.PeerError, match="the optimizer cannot step"):
        optimizer.step()
    ash.load(good, state)
    optimizer.zero_grad()
    squared(model, rank, 0).backward()
    optimizer.step()
    ash.save(state, good)


def test_only_a_load_of_the_model_and_its_optimizer_clears_an_abort(tmp_path):
    with accelerator_job(2) as job:
        job.run(late_in_clipping, tmp_path)


def late_in_the_first_backward(rank, path):
    model, reference = pair()
    ash.save(model, path)
    squared(model, rank, 0).backward()
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, torch.nan)
    launch = Accelerator.all_reduce
    with (
        mock.patch.dict(os.environ, ANYSHARD_TIMEOUT="1"),
        mock.patch.object(Accelerator, "all_reduce", lambda *a: (time.sleep(3 * rank), launch(*a))),
        contextlib.suppress(ash.PeerError),
    ):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    torch.accelerator.synchronize()
    ash.barrier()
    ash.load(path, into=model.state_dict())
    assert all(parameter.grad is None for parameter in model.parameters())
    train(model, reference, steps=2)


def test_a_load_after_an_abort_drops_gradients_that_no_optimizer_has_seen(tmp_path):
    with accelerator_job(2) as job:
        job.run(late_in_the_first_backward, tmp_path)


def behind_a_backlog(rank, leave):
    """Rank 1's device is held up for a while, as by a long queue of kernels."""
    ash.init_device_mesh(None, (5,))
    slow, one = dist.new_group([1, 4]), torch.ones(1, device=DEVICE)
    mesh = ash.DeviceMesh(DEVICE, [[0, 1], [2, 3]])
    if rank < 4:
        x = sliced(ramp(64, 64), mesh, ash.Replicate(), ash.Shard(0))
        x.full_tensor().cpu()
    for pause in (0, 4) if rank in (1, 4) else ():
        time.sleep(pause * (rank == 4))
        dist.all_reduce(one, group=slow)
        if rank == 4 or not pause:
            one.item()
    if rank < 4:
        y = x.full_tensor()
        if (rank, leave) == (0, "destroy"):
            dist.destroy_process_group()
        assert torch.equal(y.cpu(), ramp(64, 64))
    if (rank, leave) == (3, "exit"):
        os._exit(0)


@pytest.mark.parametrize("leave", ["destroy", "exit"])
def test_a_rank_that_leaves_in_good_order_aborts_nothing(leave):
    with accelerator_job(5) as job:
        job.run(behind_a_backlog, leave, may_die=leave == "exit")


def send_and_leave(rank):
    ash.init_device_mesh(None, (2,))
    meshes = [ash.DeviceMesh(DEVICE, [each]) for each in (0, 1)]
    x = sliced(ramp(64, 64) * (1 - rank), meshes[rank], ash.Shard(0))
    ash.transfer({} if rank else {"x": x}, into={"x": x} if rank else {})
    if rank == 0:
        dist.destroy_process_group()
        os._exit(0)
    assert torch.equal(x.to_local().cpu(), ramp(64, 64))


def test_a_rank_that_sends_and_leaves_strands_nobody():
    with accelerator_job(2, env={"SIM_PROXY_SECONDS": "0.5"}) as job:
        job.run(send_and_leave, may_die=True)


def killed_with_two_communicators_stuck(rank):
    model, _ = pair(mesh=ash.init_device_mesh(DEVICE, (2, 2)))
    squared(model, rank, 0).backward()
    loss = squared(model, rank, 1)
    if rank == 3:
        mock.patch.object(Accelerator, "reduce_scatter", die).start()
    with pytest.raises(ash.PeerError, match="rank 3"):
        loss.backward()
    torch.accelerator.synchronize()


def test_a_death_on_a_hybrid_mesh_frees_every_device():
    with accelerator_job(4) as job:
        job.start(killed_with_two_communicators_stuck)
        job.finish(ranks=[0, 1, 2], timeout=50)


def interrupted_between_steps(rank, path):
    model, reference = pair()
    train(model, reference, steps=2)
    with pytest.raises(KeyboardInterrupt):
        squared(model, rank, 0).backward()
        signal.raise_signal(signal.SIGINT)
    ash.barrier()
    ash.save(model, path)
    train(model, reference, steps=2)


def test_ctrl_c_aborts_nothing_that_all_ranks_have_launched(tmp_path):
    with accelerator_job(2) as job:
        job.run(interrupted_between_steps, tmp_path)


def write_too_early(rank, path):
    mesh = ash.init_device_mesh(None, (2,))
    x = sliced(ramp(9, 4), mesh, ash.Shard(0))
    assert torch.equal(whole(x), ramp(9, 4))
    with simgpu.taking_reports("^race"):
        work = x.redistribute(mesh, [ash.Replicate()], async_op=True)
        if rank == 1:
            x.to_local().zero_()
            with pytest.raises(ValueError, match="written to while it was being read"):
                work.wait()
        else:
            work.wait()
        dist.all_reduce(torch.zeros(1))
    with pytest.raises(ValueError, match=r"saving is refused.*written to"):
        ash.save({"x": torch.ones(1, device=DEVICE)}, f"{path}/{rank}", group=ash.LOCAL)


def test_a_write_to_the_source_of_a_move_under_way_is_loud_on_every_rank(tmp_path):
    with accelerator_job(2) as job:
        job.run(write_too_early, tmp_path)
