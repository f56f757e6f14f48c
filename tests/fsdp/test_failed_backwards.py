"""After a backward has raised on every rank, none of it lands in the next step's gradients."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import anyshard as ash
from anyshard import settings
from tests.support.jobs import DEVICE, in_both_modes, on_accelerators
from tests.support.training import (
    assert_same_gradients,
    batch,
    is_dtensor_mode,
    pair,
    reference_backward,
    shard,
    squared,
    train,
    whole,
)


class Call(torch.autograd.Function):
    """Passes `x` on, and calls `function` in the backward."""

    @staticmethod
    def forward(ctx, x, function):
        ctx.function = function
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.function()
        return gradient, None


def fail():
    raise ZeroDivisionError


def fail_once(has_failed, pause):
    if not has_failed.is_set():
        time.sleep(pause)
        has_failed.set()
        fail()


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("afresh", [False, True])
@on_accelerators(2)
def test_backward_again_after_a_cpu_node_has_raised(rank, set_to_none, afresh):
    """The device's thread is in the middle of its own nodes then, at a different one each time."""
    model, reference = pair()
    reference_backward(reference, 0, squared)
    optimizer = torch.optim.SGD(model.parameters())
    for trial in range(12):
        failure = partial(fail_once, threading.Event(), trial / 1500)
        on_host = Call.apply(torch.zeros((), requires_grad=True), failure)
        x = batch(rank) + on_host.to(DEVICE) if trial % 4 == 3 else batch(rank)
        loss = model(x).square().mean() + (0 if trial % 4 == 3 else on_host.to(DEVICE))
        with pytest.raises(ZeroDivisionError):
            loss.backward(retain_graph=True)
        optimizer.zero_grad(set_to_none)
        (squared(model, rank, 0) if afresh else loss).backward()
        assert_same_gradients(model, reference)


class Overtaken:
    """Has a node on the CPU fail while the device's thread is in `pause`."""

    def __init__(self, seconds=0.2):
        self.seconds, self.has_paused = seconds, threading.Event()

    def pause(self, *_):
        if not self.has_paused.is_set():
            self.has_paused.set()
            time.sleep(self.seconds)

    def checkpointed(self, block, x, pauses_first=False):
        """Pauses before or after the block is run again, ahead of the checkpoint's own backward."""

        def run(x):
            if torch.is_grad_enabled() and pauses_first:
                self.pause()
            x = block(x)
            if torch.is_grad_enabled():
                self.pause()
            return x

        return checkpoint(run, x, use_reentrant=True)

    def loss(self, forward):
        on_host = Call.apply(torch.zeros((), requires_grad=True), self._fail)
        return forward().square().mean() + on_host.to(DEVICE)

    def _fail(self):
        assert self.has_paused.wait(30)
        fail()


def fail_and_clear(loss, clear):
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    clear()


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("on_another_thread", [False, True])
@in_both_modes(2, cpu=False)
def test_zero_grad_waits_for_gradient_hooks(rank, set_to_none, on_another_thread):
    (model, reference), overtaken = pair(), Overtaken()
    squared(model, rank, 1).backward()
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(overtaken.pause)
    owner = model if is_dtensor_mode() else torch.optim.SGD(model.parameters())
    loss = overtaken.loss(lambda: model(batch(rank)))
    attempt = partial(fail_and_clear, loss, partial(owner.zero_grad, set_to_none))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(attempt).result() if on_another_thread else attempt()
    squared(model, rank, 0).backward()
    reference_backward(reference, 0, squared)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("then", ["forward", "barrier"])
@in_both_modes(2, cpu=False)
def test_the_program_waits_for_a_reentrant_checkpoint(rank, then):
    (model, reference), overtaken = pair(), Overtaken(0.1 + 0.2 * rank)
    loss = overtaken.loss(lambda: model(batch(rank), call=overtaken.checkpointed))
    fail_and_clear(loss, ash.barrier if then == "barrier" else lambda: None)
    loss = squared(model, rank, 0)
    time.sleep(0.3)
    loss.backward()
    reference_backward(reference, 0, squared)
    assert_same_gradients(model, reference)


@on_accelerators(2)
def test_a_backward_that_first_reaches_a_unit_in_the_next_forward(rank):
    (model, reference), overtaken = pair(sharder=partial(shard, root=False)), Overtaken()
    block, x = model.blocks[0], batch(0).requires_grad_()
    loss = overtaken.loss(lambda: overtaken.checkpointed(block, x, pauses_first=True))
    fail_and_clear(loss, lambda: None)
    callers = []

    def linger(*_):
        callers.append(threading.current_thread())
        time.sleep(0.5)

    with block.up.register_forward_pre_hook(linger):
        loss = block(x).sum()
    assert callers == [threading.current_thread()]
    loss.backward()
    reference.blocks[0](x).sum().backward()
    assert_same_gradients(block, reference.blocks[0])


@on_accelerators(1)
def test_a_backward_within_a_forward_may_call_the_engine_directly(rank):
    """As Megatron's does. No frame of PyTorch's then shows that the backward is running."""

    def call(block, x):
        y = block(x.detach()).sum()
        engine = torch.autograd.Variable._execution_engine
        engine.run_backward((y,), (torch.ones_like(y),), False, False, (), True, True)
        return x

    model, reference = pair()
    for each in (model, reference):
        each(batch(rank), path=[1], call=call)
    assert_same_gradients(model.blocks[1], reference.blocks[1])


@on_accelerators(1)
def test_the_wait_for_the_devices_thread_has_a_deadline(rank):
    (model, reference), overtaken = pair(), Overtaken(0.6)
    (weight := model.blocks[2].up.weight).register_hook(overtaken.pause)
    fail_and_clear(overtaken.loss(lambda: model(batch(rank))), lambda: None)
    late = pytest.raises(ash.PeerTimeoutError, match="still in the last backward")
    with settings.temporarily(ANYSHARD_TIMEOUT="0.1"), late:
        weight.grad = None
    train(model, reference, steps=1)


@on_accelerators(2)
def test_zero_grad_does_not_wait_for_a_rank_that_has_gone_on(rank):
    """Rank 1's device thread is a unit ahead, and so in a vote that rank 0's never joins."""
    (model, reference), overtaken = pair(), Overtaken(0.1 if rank == 0 else 0)
    optimizer = torch.optim.SGD(model.parameters())

    def call(block, x):
        x = block(x)
        return Call.apply(x, overtaken.pause) if block is model.blocks[1] else x

    def fail_later():
        assert overtaken.has_paused.wait(30)
        time.sleep(0.3 * rank)
        fail()

    on_host = Call.apply(torch.zeros((), requires_grad=True), fail_later)
    fail_and_clear(model(batch(rank), call=call).sum() + on_host.to(DEVICE), optimizer.zero_grad)
    dist.all_reduce(flag := torch.ones((), device=DEVICE))
    assert flag.item() == 2
    train(model, reference, steps=1)


@on_accelerators(2)
def test_gradients_that_the_program_has_kept_stay_zeroed(rank):
    (model, reference), overtaken = pair(), Overtaken()
    squared(model, rank, 1).backward()
    grads = [parameter.grad for parameter in model.parameters()]
    loss = overtaken.loss(lambda: overtaken.checkpointed(model, batch(rank).requires_grad_()))
    fail_and_clear(loss, partial(torch._foreach_zero_, grads))
    squared(model, rank, 0).backward()
    reference_backward(reference, 0, squared)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("forward_on_that_thread", [False, True])
@on_accelerators(2)
def test_a_hook_may_wait_for_a_thread_that_reads_gradients(rank, forward_on_that_thread):
    (model, reference), seen = pair(), []
    with ThreadPoolExecutor(1) as pool:
        model.blocks[1].up.weight.register_hook(lambda _: None)  # so that hooks run early
        model.blocks[2].up.weight.register_post_accumulate_grad_hook(
            lambda p: seen.append(pool.submit(getattr, p, "grad").result(30))
        )
        forward = partial(model, batch(rank))
        output = pool.submit(forward).result() if forward_on_that_thread else forward()
        output.square().mean().backward()
    reference_backward(reference, 0, squared)
    torch.testing.assert_close(whole(*seen), whole(reference.blocks[2].up.weight.grad))


@in_both_modes(2, cpu=False)
def test_only_dtensors_keep_a_second_gradient_until_the_backward_ends(rank):
    model, reference = pair()
    reference_backward(reference, 0, squared)
    squared(model, rank, 0).backward()
    grad = model.blocks[2].up.weight.grad
    for times in (2, 3, 4):  # with votes, and then by a recorded order
        before, at_the_last_node = grad._version, []
        x = batch(rank).requires_grad_()
        x.register_hook(lambda _, seen=at_the_last_node: seen.append(grad._version))
        model(x).square().mean().backward()
        assert (at_the_last_node == [before]) == is_dtensor_mode()
        torch.testing.assert_close(whole(grad), times * whole(reference.blocks[2].up.weight.grad))


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("mesh_shape", [(2,), (1, 2), (2, 1)])
@in_both_modes(2, transports=["auto"])
def test_one_ranks_backward_fails_before_it_has_reached_a_unit(rank, set_to_none, mesh_shape):
    """As when it runs out of memory in the loss. It serves the other's from its next forward."""
    model, reference = pair(mesh=ash.init_device_mesh(None, mesh_shape))
    optimizer = torch.optim.SGD(model.parameters())
    reference_backward(reference, 0, squared)
    for _ in range(3):
        x = batch(rank, 1).requires_grad_()
        loss = model(Call.apply(x, fail)).sum() if rank else Call.apply(model(x).sum(), fail)
        model.set_requires_all_reduce(len(mesh_shape) == 1)
        fail_and_clear(loss, partial(optimizer.zero_grad, set_to_none))
        model.set_requires_all_reduce(True)
        squared(model, rank, 0).backward()
        assert_same_gradients(model, reference)
