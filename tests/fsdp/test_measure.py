"""Seeing where a step's time and memory go, with real ranks and in a dry run."""

import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import anyshard as ash
from anyshard import settings
from tests.support.jobs import DEVICE, Job, in_both_modes, on_devices, on_ranks
from tests.support.training import pair, sgd, squared

AUTO = ["auto"]


@on_ranks(2, transports=AUTO)
def test_ranges_name_the_unit_and_the_phase(rank, tmp_path):
    model, _ = pair()
    with torch.profiler.profile() as profile:
        squared(model, rank, 0).backward()
        ash.save(model, tmp_path)
        ash.load(tmp_path, model)
    names = {event.name.removeprefix("anyshard::") for event in profile.events()}
    assert {"reduce ('blocks.1' (Block))", "gather now (Net)", "save", "load"} <= names
    assert {"end forward (Net)", "end backward (Net)"} <= names


@on_ranks(3, transports=("auto", "c10d"))
def test_the_report_names_the_rank_that_others_wait_for(rank):
    model, _ = pair()
    squared(model, rank, 0).backward()
    with ash.measure_time() as report:
        for step in range(2):
            time.sleep(0.25 * (rank == 2))
            squared(model, rank, step).backward()
    assert report.slowest_rank == 2 and str(report).endswith("The others wait for rank 2.")
    assert report.ranks[2].compute >= 0.5 and report.ranks[0].waiting > report.ranks[2].waiting
    assert all(times.gathers > 0 and times.reductions > 0 for times in report.ranks.values())


@on_devices(2, transports=AUTO)
def test_every_rank_gets_the_same_times(rank):
    model, _ = pair()
    with ash.measure_time() as report:
        squared(model, rank, 0).backward()
    dist.all_gather_object(reports := [None, None], report.ranks)
    assert reports[0] == reports[1] and list(report.ranks) == [0, 1]


def stack(depth=8, width=256):
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(depth)))


def peak_of_a_step(model, optimizers, device=DEVICE):
    with ash.track_memory(model, *optimizers) as report:
        for _ in range(2):
            model(torch.ones(4, 256, device=device)).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    (peak,) = (peak for home, peak in report.peaks.items() if home.type == device)
    assert f"a peak of {peak.total / 2**20:.1f} MiB" in str(report)
    return peak


@in_both_modes(2, transports=AUTO)
def test_the_peak_by_use_and_what_an_optimizer_in_the_backward_saves(rank):
    model, _ = pair(stack, lambda model: [ash.fully_shard(each) for each in (*model, model)])
    layer = 256 * 256 * 4
    peak = peak_of_a_step(model, [sgd(model.parameters())])
    assert peak.bytes_by_use["parameters"] == 4 * layer <= peak.bytes_by_use["optimizer"]
    assert peak.total >= 12 * layer

    usual = peak_of_a_step(model, [torch.optim.SGD(model.parameters(), 0.1)])
    assert usual.when.startswith("the backward of")
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    early = peak_of_a_step(model, [])
    assert early.total <= usual.total - 2 * layer, (early, usual)


def dry_run(_, folder, as_dtensor):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1024)
    mesh = init_device_mesh("cpu", (8, 128), mesh_dim_names=("replicas", "shards"))
    with torch.device("meta"):
        model = stack()
    for module in (*model, model):
        ash.fully_shard(module, mesh=mesh, as_dtensor=as_dtensor)
    ash.materialize(model)
    peak = peak_of_a_step(model, [ash.Muon(model.parameters())], "cpu")
    model(torch.ones(256)).sum().backward()
    assert ash.clip_grad_norm_(model.parameters(), 1.0).isfinite()
    ash.barrier()
    with pytest.raises(NotImplementedError, match="save needs other ranks"):
        ash.save(model, folder)
    dist.destroy_process_group()
    return peak.bytes_by_use["parameters"]


def test_a_dry_run_on_the_fake_process_group(tmp_path):
    with Job(1, backend=None) as job:
        for as_dtensor in (False, True):
            assert job.run(dry_run, tmp_path / "run", as_dtensor) == [8 * 2 * 256 * 4]
    assert not (tmp_path / "run").exists()


def load_the_next_batch(seconds):
    time.sleep(seconds)


@pytest.mark.integration
@on_ranks(3, transports=AUTO)
def test_a_timeout_says_where_the_late_rank_is(rank):
    model, _ = pair()
    squared(model, rank, 0)
    with settings.temporarily(ANYSHARD_TIMEOUT="3"):
        if rank == 1:
            load_the_next_batch(5)
        else:
            place = r"rank 1 is at \S*test_measure.py:\d+ in load_the_next_batch, from .* in test_a"
            with pytest.raises(ash.PeerTimeoutError, match=place):
                squared(model, rank, 0)
    dist.barrier()
    ash.barrier()
