"""Whenever ranks or hosts are killed, the run goes on from a snapshot, with the same result."""

import os
import signal
import subprocess
import sys

import pytest
import torch

import anyshard as ash
from tests.support.jobs import DIED, Job
from tests.support.kills import BATCH, SAMPLES, adam, kill_and_resume, new_model, train
from tests.support.snapshots import manager


@pytest.mark.parametrize("kills", [2, pytest.param(12, marks=pytest.mark.integration)])
def test_seeded_kills(tmp_path, kills):
    assert kill_and_resume(tmp_path, kills, seed=kills).total() >= kills


def survive(rank, folder, victim):
    def set_up(ranks):
        mesh, model = ash.DeviceMesh("cpu", ranks), new_model(0)
        for module in (*model, model):
            ash.fully_shard(module, mesh=mesh)
        sampler = ash.ElasticSampler(SAMPLES, batch_size=BATCH, seed=3, group=mesh)
        state = {"model": model, "optim": adam(model), "data": sampler}
        return mesh, state, manager(folder, rank, group=mesh)

    def snapshot(step):
        run.snapshot(step, state)
        if (rank, step) == (victim, 5):
            os.kill(os.getpid(), signal.SIGKILL)

    mesh, state, run = set_up([0, 1, 2, 3])
    with pytest.raises(ash.PeerError) as caught:
        train(*state.values(), 8, after=snapshot)
    assert victim in caught.value.ranks
    run.close()  # which must not take this for the end of the run
    mesh, state, run = set_up([other for other in range(4) if other != victim])
    ash.barrier(mesh)
    with run:
        assert run.load(into=state).step in (4, 5)
        train(*state.values(), 8, after=snapshot)
    return ash.full_state_dict(state["model"], rank=None, group=mesh)


@pytest.mark.parametrize("victim", [0, 2])
def test_the_survivors_go_on_in_their_own_processes(tmp_path, victim):
    with Job(4) as job:
        results = job.run(survive, tmp_path, victim, may_die=True)
    reference = new_model(0)
    train(reference, adam(reference), ash.ElasticSampler(SAMPLES, batch_size=BATCH, seed=3), 8)
    assert results.pop(victim) == DIED
    torch.testing.assert_close(results, [reference.state_dict()] * 3, rtol=0, atol=1e-12)


UNCLOSED = """
import sys, torch, anyshard as ash
run = ash.CheckpointManager(sys.argv[1] + "/run", local=sys.argv[1] + "/local")
run.snapshot(1, {"w": torch.ones(3)})
"""


@pytest.mark.integration
@pytest.mark.parametrize("ending", ["run.save(1, {})", "sys.exit(1)", "run.save(1, {}); 1 / 0"])
def test_a_manager_that_is_never_closed_removes_only_what_a_checkpoint_covers(tmp_path, ending):
    command = [sys.executable, "-c", UNCLOSED + ending, str(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert bool(list(tmp_path.glob("local/*/*/manifest"))) == bool(done.returncode), done.stderr
    assert ("snapshots --clear" in done.stderr) == (ending == "sys.exit(1)")
