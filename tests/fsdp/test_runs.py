"""Whole runs, drawn at random, end with the weights of the unsharded model's."""

import copy
import random

import pytest
import torch
import torch.distributed as dist

import anyshard as ash
from tests.support.jobs import run_on_shared_job
from tests.support.training import Net, assert_same, batch, pair, shard

STEPS = 7
EVENTS = ("step", "step", "step", "cleared", "failed", "skipped", "rolled back")


def draw(seed):
    """The jobs of a run: each one's number of ranks and its events, with their seeds."""
    rng = random.Random(seed)
    return [
        (size, [(rng.choice(EVENTS), rng.getrandbits(20)) for _ in range(STEPS)])
        for size in rng.sample([1, 2, 3], 3)
    ]


def micro_batches(seed, size):
    """The seeds of each rank's."""
    rng = random.Random(seed)
    return [[rng.getrandbits(20) for _ in range(rng.randint(1, 3))] for _ in range(size)]


def loss(model, seed, call=lambda block, x: block(x)):
    path = random.Random(seed).choice([None, None, [0, 2], [1]])
    return model(batch(seed), path=path, call=call).square().mean()


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.02, eps=1e-3)


def run_out_of_memory(block, x):
    raise torch.OutOfMemoryError


def spoil_a_batch(model, optimizer, event, seed, rank):
    """A batch that never reaches the weights, and the recovery that the manual describes."""
    size = dist.get_world_size()
    is_culprit = rank == seed % size
    try:
        model.set_requires_gradient_sync(event != "cleared")
        if event == "failed" and is_culprit:
            loss(model, seed, run_out_of_memory)
        value = loss(model, seed + rank)
        if not (event == "skipped" and is_culprit):
            value.backward()
    except (torch.OutOfMemoryError, ash.AnyshardError):
        pass
    if event != "cleared":
        ash.barrier()
    optimizer.zero_grad()


def train_in_one_job(rank, folder, events, as_dtensor):
    model, _ = pair(as_dtensor=as_dtensor)
    state = {"model": model, "optimizer": (optimizer := adamw(model))}
    with ash.CheckpointManager(folder, keep=30, signals=()) as run:
        step = (run.load(into=state) or {"step": 0})["step"]
        for event, seed in events:
            if event == "rolled back" and step > 1:
                step = run.load(into=state, step=1 + seed % (step - 1))["step"]
            elif event not in ("step", "rolled back"):
                spoil_a_batch(model, optimizer, event, seed, rank)
            own = micro_batches(seed, dist.get_world_size())[rank]
            for number, each in enumerate(own, 1):
                model.set_requires_gradient_sync(number == len(own))
                loss(model, each).backward()
            optimizer.step()
            optimizer.zero_grad()
            run.save(step := step + 1, {**state, "step": step})


def unsharded_run(jobs):
    torch.manual_seed(0)
    optimizer, history = adamw(model := Net()), []
    for size, events in jobs:
        for event, seed in events:
            if event == "rolled back" and len(history) > 1:
                del history[1 + seed % (len(history) - 1) :]
                model, optimizer = copy.deepcopy(history[-1])
            for own in micro_batches(seed, size):
                for each in own:
                    (loss(model, each) / size).backward()
            optimizer.step()
            optimizer.zero_grad()
            history.append(copy.deepcopy((model, optimizer)))
    return model


def compare(rank, folder, seed):
    with ash.CheckpointManager(folder, keep=30, signals=()) as run:
        run.load(into={"model": (model := shard(Net()))}, strict=False)
    assert_same(model, unsharded_run(draw(seed)), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.integration) for n in range(2, 12))]
)
def test_a_run_with_uneven_batches_failures_roll_backs_and_resumes(seed, tmp_path):
    transport = "c10d" if seed % 3 == 2 else "auto"
    for size, events in draw(seed):
        run_on_shared_job(
            size, transport, train_in_one_job, tmp_path, events, as_dtensor=bool(seed % 2)
        )
    run_on_shared_job(2, "auto", compare, tmp_path, seed)
