"""Deferred all-reduces, the all-reduce hook, and gradient hooks within the backward."""

import random
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import anyshard as ash
from anyshard.fsdp.coordinator import current_coordinator
from anyshard.fsdp.unit_moves import UnitMover
from tests.support.jobs import DEVICE, in_both_modes, on_ranks
from tests.support.training import (
    Net,
    assert_same,
    assert_same_gradients,
    batch,
    pair,
    reference_backward,
    sgd,
    squared,
    train,
)

AUTO = ["auto"]


def counting(method):
    return mock.patch.object(
        UnitMover, method, autospec=True, side_effect=getattr(UnitMover, method)
    )


def hybrid():
    return ash.init_device_mesh(DEVICE, (2, 2))


def micro_batch(model, seed, path=None):
    return model(batch(seed), path=path).square().mean()


@in_both_modes(4, transports=("auto", "collectives"))
def test_a_deferred_all_reduce_runs_once_with_any_paths_and_counts(rank):
    model, reference = pair(mesh=hybrid())
    optimizers, rng = [sgd(each.parameters()) for each in (model, reference)], random.Random(0)
    even = [[None] * 3] * 4
    steps = [even, even, [[None, None, [0]]] * 4, even, even, [[[0, 1]] * 3] * 4]
    for _ in range(4):
        choices = [None, [0, 2], [1]]
        steps.append([rng.choices(choices, k=rng.randint(1, 3)) for _ in range(4)])
    for step, paths in enumerate(steps):
        with counting("reduce") as reduce:
            for number, path in enumerate(paths[rank], 1):
                model.set_requires_all_reduce(number == len(paths[rank]))
                micro_batch(model, 100 * step + 10 * rank + number, path).backward()
        assert paths is not even or reduce.call_count == 4
        for other, own in enumerate(paths):
            for number, path in enumerate(own, 1):
                (micro_batch(reference, 100 * step + 10 * other + number, path) / 4).backward()
        assert_same_gradients(model, reference)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same(model, reference)


@in_both_modes(4, transports=AUTO)
def test_gradients_that_await_their_all_reduce_are_gradients(rank):
    model, reference = pair(mesh=hybrid())
    optimizer = sgd(model.parameters())
    model.set_requires_all_reduce(False)
    micro_batch(model, rank, [rank % 3]).backward()
    with pytest.raises(ValueError, match="held back"):
        optimizer.step()
    optimizer.zero_grad()
    squared(model, rank, 0).backward()
    model.set_gradient_divide_factor(4)  # which makes a new plan
    model.set_requires_gradient_sync(False)
    squared(model, rank, 1).backward()
    model.set_requires_gradient_sync(True)
    squared(model, rank, 2).backward()
    for step in range(3):
        for other in range(4):
            (squared(reference, other, step) / 4).backward()
    assert_same_gradients(model, reference)


@in_both_modes(4, transports=("auto", "collectives"))
def test_the_all_reduce_hook_joins_two_sharded_replicas(rank):
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("replicas", "shards"))
    model, reference = pair(mesh=mesh["shards"])
    calls = []

    def average(flat):
        calls.append(flat.ndim)
        dist.all_reduce(flat, group=mesh.get_group("replicas"))
        flat.div_(2)

    for module in (*model.blocks, model):
        stream = torch.Stream(DEVICE) if module is model and DEVICE != "cpu" else None
        module.set_all_reduce_hook(average, stream=stream)
    train(model, reference)
    assert calls == [1] * 12


@on_ranks(2, transports=["c10d"])
def test_the_all_reduce_hook_runs_at_the_same_point_on_a_slow_rank(rank):
    model, _ = pair()
    events, coordinator = [], current_coordinator()
    for number, block in enumerate(model.blocks):
        block.set_all_reduce_hook(lambda _, number=number: events.append(f"hook {number}"))
        block.up.register_full_backward_hook(lambda *_, number=number: events.append(number))

    def wait_late(ticket, wait=coordinator.wait):
        time.sleep(0.02 * rank)  # in which the calls after this one end too
        wait(ticket)

    for step in range(2):
        loss = squared(model, rank, step)
        with mock.patch.object(coordinator, "wait", wait_late):
            loss.backward()
    dist.all_gather_object(on_each := [None, None], events)
    assert on_each[0] == on_each[1]


def step_in_backward(model, seen=None):
    for parameter in model.parameters():
        optimizer = sgd([parameter])

        def hook(parameter, optimizer=optimizer):
            if seen is not None:
                seen.append(sum(p.grad is not None for p in model.parameters()))
            optimizer.step()
            optimizer.zero_grad()

        parameter.register_post_accumulate_grad_hook(hook)


class Tied(Net):
    def __init__(self):
        super().__init__()
        self.blocks[2].up.weight = self.blocks[0].up.weight


@pytest.mark.parametrize("make", [Net, Tied])
@in_both_modes(2, transports=("auto", "c10d"))
def test_an_optimizer_in_the_backward_steps_each_parameter_once(rank, make):
    model, reference = pair(make)
    step_in_backward(model, seen := [])
    optimizer = sgd(reference.parameters())
    usual = [0, 1, 2]
    unusual = [[[2, 1, 0]] * 2, [[0, 1, 0, 2]] * 2, [usual, [2, 1, 2, 0]]]
    for step, paths in enumerate([[usual] * 2] * 3 + unusual):
        if step == 3:
            model.blocks[0].set_gradient_divide_factor(2)  # a new plan for one side of the tie

        def loss(model, rank, step, paths=paths):
            return model(batch(rank, step), path=paths[rank]).square().mean()

        seen.clear()
        loss(model, rank, step).backward()
        assert len(seen) == len(list(model.parameters()))
        reference_backward(reference, step, loss)
        optimizer.step()
        optimizer.zero_grad()
        assert_same(model, reference)


@on_ranks(2, transports=AUTO)
def test_an_optimizer_in_the_backward_never_steps_on_a_penalty_alone(rank):
    model, _ = pair()
    step_in_backward(model)
    penalty = model.blocks[0].down.bias.sum()  # autograd saves nothing of a bias
    with pytest.raises(ash.AnyshardError, match=r"'down.bias'.*weight penalty"):
        (micro_batch(model, rank) + penalty).backward()
    ash.barrier()


@in_both_modes(2, transports=AUTO)
def test_an_optimizer_in_the_backward_steps_in_the_last_micro_batch(rank):
    for switch in ("set_requires_gradient_sync", "set_requires_all_reduce"):
        model, reference = pair(Tied, mesh=ash.init_device_mesh(DEVICE, (2, 1)))
        step_in_backward(model, seen := [])
        optimizer = sgd(reference.parameters())
        for counts in ([2, 2], [1, 3], [2, 2]):
            seen.clear()
            for number in range(1, counts[rank] + 1):
                getattr(model, switch)(number == counts[rank])
                micro_batch(model, 10 * rank + number).backward()
            assert len(seen) == len(list(model.parameters()))
            for other, count in enumerate(counts):
                for number in range(1, count + 1):
                    (micro_batch(reference, 10 * other + number) / 2).backward()
            optimizer.step()
            optimizer.zero_grad()
            assert_same(model, reference)


@on_ranks(2, transports=AUTO)
def test_a_unit_that_stays_gathered_sees_what_its_hooks_write(rank):
    model, reference = pair(as_dtensor=True)
    model.set_reshard_after_backward(False)

    def descend(parameter):
        parameter.data.add_(parameter.grad, alpha=-0.1)  # which changes no version
        parameter.grad = None

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(descend)
    for step in range(2):
        squared(model, rank, step).backward()
        reference_backward(reference, step, squared)
        for parameter in reference.parameters():
            descend(parameter)
    assert_same(model, reference)


@in_both_modes(2, transports=AUTO)
def test_hooks_run_as_each_reduction_ends_and_may_be_collective(rank):
    model, _ = pair(lambda: Net(depth=6))
    events = []
    for number, block in enumerate(model.blocks):
        block.up.weight.register_post_accumulate_grad_hook(
            lambda p, number=number: events.append((number, reduce.call_count, p.grad.norm()))
        )
    for step in range(3):
        events.clear()
        with counting("reduce") as reduce:
            squared(model, rank, step).backward()
        lag = int(DEVICE != "cpu")
        expected = [(5 - done, done + 1 + lag) for done in range(6)]
        assert [event[:2] for event in events] == expected


@on_ranks(2, transports=AUTO)
def test_a_unit_that_needs_no_parameters_in_backward_is_not_gathered(rank):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(7, 5), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 1))
    for module in (*model[:2], model):
        ash.fully_shard(module)
    found = []
    for flag in (True, False):
        for module in model[:2]:  # the second does need its weight, and so is gathered anyway
            module.set_unshard_in_backward(flag)
        for _ in range(3):
            model.zero_grad()
            loss = model(torch.tensor([rank, 3])).sum()
            with counting("gather") as gather:
                loss.backward()
        found.append((gather.call_count, [p.grad.full_tensor() for p in model.parameters()]))
    assert [count for count, _ in found] == [2, 1]
    torch.testing.assert_close(found[0][1], found[1][1])
