"""A snapshot's copy runs beside the next forward, and yet holds the state of its own step."""

import threading
from unittest import mock

import torch
from torch import nn

import anyshard as ash
from anyshard.checkpoint.snapshots.capture import Downloads
from tests.support.jobs import DEVICE, on_accelerators, select_device
from tests.support.snapshots import manager
from tests.support.training import Block, Net, pair, squared, whole


class Counting(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


def step(model, optimizer, rank):
    squared(model, rank, 0).backward()
    optimizer.step()
    optimizer.zero_grad()


@on_accelerators(2)
def test_later_steps_do_not_reach_into_it(rank, tmp_path):
    """The simulated accelerator reports any write that is not ordered after the copy."""
    model, _ = pair(lambda: Net(Counting))
    state = {"model": model, "optim": (optimizer := torch.optim.AdamW(model.parameters()))}
    with manager(tmp_path, rank) as run:
        for number in range(4):
            step(model, optimizer, rank)
            expected = {key: whole(value) for key, value in model.state_dict().items()}
            run.snapshot(number, state)
        for _ in range(2):
            step(model, optimizer, rank)
        assert run.snapshots() == [2, 3]
        torch.testing.assert_close(dict(run.load()["model"]), expected, rtol=0, atol=0)


@on_accelerators(2)
def test_a_write_outside_a_step_drops_one_snapshot_and_ends_the_overlap(rank, tmp_path):
    select_device(rank)
    model = ash.fully_shard(nn.Linear(4, 4, bias=False, device=DEVICE))
    state = {"model": model, "optim": torch.optim.SGD(model.parameters())}
    has_written, finish = threading.Event(), Downloads.finish

    def finish_late(downloads):
        assert has_written.wait(30)
        return finish(downloads)

    with manager(tmp_path, rank) as run, mock.patch.object(Downloads, "finish", finish_late):
        for number in (1, 2):
            run.snapshot(number, state)
            if number == 1:
                torch.accelerator.synchronize()  # or the simulator would report the race itself
            with torch.no_grad():
                model.weight.fill_(number)
            has_written.set()
        assert run.snapshots() == [2]
        assert run.load()["model"]["weight"].unique().tolist() == [1]
