"""A save from a signal's handler, which may interrupt anything."""

import functools
import signal

import pytest
import torch
from torch import nn

import anyshard as ash
from tests.support.jobs import on_ranks
from tests.support.tensors import world_mesh


@on_ranks(2, transports=("auto",))
def test_a_save_in_a_handler_is_refused_and_training_goes_on(rank, tmp_path):
    model = nn.Sequential(*(ash.fully_shard(nn.Linear(4, 4), mesh=world_mesh()) for _ in "ab"))
    optimizer = torch.optim.SGD(ash.fully_shard(model, mesh=world_mesh()).parameters(), 0.01)
    refusals = []

    def handler(save, *arguments):
        with pytest.raises(ash.AnyshardError, match="should_stop"):
            save(model, tmp_path)
        refusals.append(save)

    def once(number, frame):
        signal.signal(number, signal.SIG_IGN)
        handler(ash.save)

    saves = (ash.save, ash.async_save, ash.export)
    before = signal.getsignal(signal.SIGALRM)
    for each in [once, *(functools.partial(handler, save) for save in saves)] * 5:
        signal.signal(signal.SIGALRM, each)
        count = len(refusals)
        signal.setitimer(signal.ITIMER_REAL, 0.0002 * (1 + rank + count))
        for _ in range(3):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
        while len(refusals) == count:
            pass
    signal.signal(signal.SIGALRM, direct := lambda *_: ash.save(model, tmp_path))
    direct(signal.SIGALRM, None)  # no signal has called it
    signal.signal(signal.SIGALRM, before)
