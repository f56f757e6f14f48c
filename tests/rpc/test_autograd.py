"""Distributed autograd gives the local program's gradients."""

import copy
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import anyshard as ash
from anyshard import rpc
from anyshard.rpc import autograd, contexts, wire, worker
from anyshard.rpc.connection import Connection
from tests.support.jobs import DEVICE, DIED, Job, on_accelerators, on_ranks
from tests.support.rpc_jobs import echo, eventually, on_caller, started
from tests.support.tensors import slow_one

kept = {}  # on each worker


def weight(rank, is_local):
    """Each worker's own leaf. The local program has copies of them all."""
    if (rank, is_local) not in kept:
        made = torch.linspace(-1, 1 + rank, 3, dtype=torch.float64)
        kept[rank, is_local] = made.requires_grad_()
    return kept[rank, is_local]


@rpc.expose
def gradient_of_weight(context):
    return autograd.get_gradients(context).get(weight(rpc.get_worker_info().id, False))


@rpc.expose
def program(seed, depth, rank, is_local, *values):
    """A random one, which calls others in every way, and returns results that may go unused."""
    rng, values = random.Random(seed), [*values, weight(rank, is_local)]
    for _ in range(4):
        a, b = rng.choices(values, k=2)
        step, to, way = rng.randrange(5), rng.randrange(3), rng.randrange(3)
        if step < 2 and depth:
            args = rng.getrandbits(30), depth - 1, to, is_local, a, b
            if is_local:
                values += program(*args)
            elif way == 0:
                values += rpc.rpc_sync(to, program, args)
            elif way == 1:
                values += rpc.rpc_async(to, program, args).wait()
            else:
                values += rpc.remote(to, program, args).to_here()
        else:
            values.append([a + b, a.detach() + b, (a * b).sin(), (a - b).tanh_(), a.cos()][step])
    return rng.choices(values, k=rng.randint(1, 3))


@rpc.expose
def leftovers():
    agent = worker.running()
    return len(agent.contexts) + len(agent.contexts.sent) + len(agent.passes)


def assert_all_is_freed(ranks=(0, 1, 2)):
    eventually(lambda: not any(rpc.rpc_sync(rank, leftovers) for rank in ranks))


@on_caller(3, num_worker_threads=2)
def test_random_programs_from_several_threads():
    def check(seed):
        x = torch.tensor([0.5, -1, 2], dtype=torch.float64, requires_grad=True)
        loss = program(seed, 3, 0, True, x)[0].sum() + (x * weight(0, True)).sum() * (seed % 2)
        leaves = [x, *(weight(rank, True) for rank in range(3))]
        if loss.grad_fn is None:
            return
        wanted = torch.autograd.grad(loss, leaves, allow_unused=True)
        with autograd.context() as context:
            loss = program(seed, 3, 0, False, x)[0].sum() + (x * weight(0, False)).sum() * (
                seed % 2
            )
            autograd.backward(context, [loss])
            found = [rpc.rpc_sync(rank, gradient_of_weight, (context,)) for rank in range(3)]
            torch.testing.assert_close([autograd.get_gradients(context).get(x), *found], wanted)
        assert x.grad is None

    for rank in range(3):
        weight(rank, True), rpc.rpc_sync(rank, program, (0, 0, rank, False))
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(check, range(90)))
    assert_all_is_freed()


@rpc.expose
def squash(x, depth=1):
    for _ in range(depth):
        x = x.tanh()
    return x


@on_caller(2)
@pytest.mark.parametrize("depth", [1, wire.MAX_FORESEEN])
def test_each_node_runs_once_and_messages_grow_with_the_calls_alone(depth):
    x, seen = torch.ones(2, requires_grad=True), []

    def run(call):
        y = x * 1
        y.register_hook(lambda grad: seen.append(grad) or grad.clamp(max=1.5))
        for _ in range(20):  # a million paths
            y = y + call(y) / 8
        return y.sum()

    (wanted,) = torch.autograd.grad(run(lambda y: squash(y, depth)), x)
    with autograd.context() as context:
        loss = run(lambda y: rpc.rpc_sync(1, squash, (y, depth)))
        with mock.patch.object(
            Connection, "send", autospec=True, side_effect=Connection.send
        ) as spy:
            autograd.backward(context, [loss])
        torch.testing.assert_close(autograd.get_gradients(context)[x], wanted)
    assert len(seen) == 2 and spy.call_count == (21 if depth == 1 else 22)


@on_caller(2)
def test_separate_losses_retained_graphs_and_no_grad():
    x, y = (torch.ones(2, requires_grad=True) for _ in range(2))
    with autograd.context() as context:
        first, second = (rpc.rpc_sync(1, squash, (each,)).sum() for each in (x, y))
        autograd.backward(context, [first], retain_graph=True)
        assert list(autograd.get_gradients(context)) == [x]
        autograd.backward(context, [first])
        autograd.backward(context, (second,))
        found = autograd.get_gradients(context)
        assert torch.equal(found[x], 2 * found[y])
        with pytest.raises(RuntimeError, match="a second time"):
            autograd.backward(context, [first])
        with torch.no_grad():
            assert not rpc.rpc_sync(1, squash, (x,)).requires_grad
    assert_all_is_freed((0, 1))


@on_caller(1)
def test_gradients_have_memory_of_their_own_and_are_not_copied_without_need():
    x, y, layer = (
        torch.ones(4, requires_grad=True),
        torch.ones(4, requires_grad=True),
        nn.Linear(4, 4),
    )
    places = []
    layer.weight.register_hook(lambda grad: places.append(grad.data_ptr()))
    with autograd.context() as context:
        autograd.backward(context, [layer(x + y).sum(), x.sum() * 0])
        found = autograd.get_gradients(context)
    found[x].zero_()
    assert found[y].any() and [found[layer.weight].data_ptr()] == places


@rpc.expose
@rpc.functions.async_execution
def pass_on(to, x):
    return rpc.rpc_async(to, squash, (x,)).then(
        lambda done: rpc.rpc_sync(0, squash, (done.wait(),))
    )


@on_caller(3)
def test_callbacks_and_rrefs_carry_the_context():
    x = torch.ones((), requires_grad=True)
    (wanted,) = torch.autograd.grad(squash(x, 3), x)
    with autograd.context() as context:
        ref = rpc.remote(2, squash, (rpc.rpc_sync(1, pass_on, (2, x)),))
        ref.backward(context, retain_graph=True)
        rpc.RRef(ref.to_here()).backward(context)
        torch.testing.assert_close(autograd.get_gradients(context)[x], 2 * wanted)
        with pytest.raises(RuntimeError, match="only its owner"):
            ref.backward()
    rpc.RRef(squash(x, 3)).backward()
    assert x.grad == wanted


@rpc.expose
class Table(nn.Embedding):
    def __init__(self, **options):
        torch.manual_seed(0)
        super().__init__(9, 4, **options)


@on_caller(2, expose=[torch.optim.Adagrad, torch.optim.AdamW])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_remote_module_and_a_distributed_optimizer_train_as_local_ones(is_sparse):
    kind = torch.optim.Adagrad if is_sparse else torch.optim.AdamW
    ids, head, unused = torch.tensor([1, 5, 1]), nn.Linear(4, 2), nn.Parameter(torch.ones(2))
    table, own_head = Table(sparse=is_sparse), copy.deepcopy(head)
    optimizer = kind([*table.parameters(), *own_head.parameters()], lr=0.1)
    remote = rpc.RemoteModule("w1/cpu", Table, kwargs={"sparse": is_sparse})
    refs = [*remote.remote_parameters(), *map(rpc.RRef, [*head.parameters(), head.bias, unused])]
    distributed = rpc.DistributedOptimizer(kind, refs, lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        own_head(table(ids)).square().sum().backward()
        optimizer.step()
        with autograd.context() as context:
            autograd.backward(context, [head(remote.forward_async(ids).wait()).square().sum()])
            distributed.step(context)
    torch.testing.assert_close(remote.get_module_rref().to_here().weight, table.weight)
    torch.testing.assert_close(head.state_dict(), own_head.state_dict())
    assert head.weight.grad is None and unused.tolist() == [1, 1]
    assert not remote.eval().get_module_rref().to_here().training
    assert torch.equal(rpc.rpc_sync(1, echo, (remote,))(ids), remote(ids))
    for refused in (remote.parameters, remote.state_dict, nn.Sequential(remote).half):
        with pytest.raises(ValueError, match="RemoteModule"):
            refused()
    with pytest.raises(rpc.NotExposedError, match="SGD"):
        rpc.DistributedOptimizer(torch.optim.SGD, refs)
    with pytest.raises(rpc.NotExposedError, match="Linear"):
        rpc.RemoteModule("rank:1", nn.Linear, (1, 1))
    with pytest.raises(TypeError, match="not an instance"):
        rpc.RemoteModule("w1", nn.ReLU(), (ids,))


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "replicate": replicate,
    "fully_shard": ash.fully_shard,
    "fsdp2": lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (2,))),
}


class Either(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList([torch.ones(1), torch.ones(1)])

    def forward(self, x, which):
        return (self.weights[which] * x).sum()


@on_ranks(2, transports=["auto"])
def test_ddp_with_accumulation_and_parameters_that_one_rank_uses(rank):
    model = Either()
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    with started(rank), autograd.context() as context:
        with wrapped.no_sync():
            autograd.backward(context, [wrapped(torch.tensor(2.0 + rank), 0)])
        autograd.backward(context, [wrapped(torch.tensor(10.0), rank)])
        assert [autograd.get_gradients(context)[each] for each in model.weights] == [7.5, 5]


@on_caller(2)
def test_pytorchs_chained_futures_carry_the_context_and_other_threads_are_warned_of():
    x = torch.ones((), requires_grad=True)
    (wanted,) = torch.autograd.grad(squash(x, 2), x)
    with autograd.context() as context, ThreadPoolExecutor() as threads:
        both = torch.futures.collect_all([rpc.rpc_async(1, call_on_later, (0, x))])
        y = both.then(lambda done: rpc.rpc_sync(1, squash, (done.wait()[0].wait(),))).wait()
        autograd.backward(context, [y])
        torch.testing.assert_close(autograd.get_gradients(context)[x], wanted)
        with pytest.warns(UserWarning, match="outside their context"):
            autograd.backward(context, [threads.submit(rpc.rpc_sync, 1, squash, (x,)).result() * 2])


@on_ranks(2, transports=["auto"])
@pytest.mark.parametrize("how", ["ddp", "replicate", "fully_shard", "fsdp2"])
def test_beside_data_parallelism(rank, how):
    torch.manual_seed(0)
    model, xs = nn.Linear(3, 2), torch.randn(2, 4, 3, requires_grad=True)
    wanted = torch.autograd.grad(squash(model(squash(xs))).sum() / 2, [model.weight, xs])
    wrapped = WRAPPERS[how](model)
    with started(rank), autograd.context() as context:
        y = wrapped(rpc.rpc_sync(1 - rank, squash, (xs[rank],)))
        autograd.backward(context, [rpc.rpc_sync(1 - rank, squash, (y,)).sum()])
        found = autograd.get_gradients(context)
    torch.testing.assert_close(found[xs][rank] / 2, wanted[1][rank])
    if how in ("ddp", "replicate"):
        torch.testing.assert_close(found[model.weight], wanted[0])
        assert model.weight.grad is None
    else:
        torch.testing.assert_close(model.weight.grad.full_tensor(), wanted[0])


class Failing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, how):
        ctx.how = how
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        if ctx.how == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        raise KeyError("in backward")


@rpc.expose
def fail_later(x, how, route):
    return (
        rpc.rpc_sync(route[0], fail_later, (x, how, route[1:])) if route else Failing.apply(x, how)
    )


def square_remotely(x):
    return rpc.rpc_sync(1, squash, (x,)).square()


@on_caller(3)
def test_errors_are_quick_and_leave_nothing():
    x = torch.ones(2, requires_grad=True)
    with autograd.context() as context:
        for route in ([], [1], [1, 2, 0, 2]):
            loss = rpc.rpc_sync(2, squash, (fail_later(rpc.rpc_sync(1, squash, (x,)), "", route),))
            with pytest.raises(KeyError, match="in backward") as caught:
                autograd.backward(context, [loss.sum()])
            assert isinstance(caught.value, RuntimeError)
        old = rpc.rpc_sync(1, squash, (x,))
        for roots, words in [
            ([], "at least one"),
            ([old], r"shape \(2,\)"),
            ([checkpoint(squash, old, use_reentrant=True).sum()], "use_reentrant=False"),
            ([checkpoint(square_remotely, x, use_reentrant=False).sum()], "within one worker"),
        ]:
            with pytest.raises(RuntimeError, match=words):
                autograd.backward(context, roots)
        with pytest.raises(RuntimeError, match="can't be nested"), autograd.context():
            pass
        with pytest.raises(RuntimeError, match=r"rpc\.autograd\.backward"):
            old.sum().backward()
    with pytest.raises(RuntimeError, match="has ended"):
        autograd.get_gradients(context)
    with autograd.context() as context, pytest.raises(RuntimeError, match="has ended; detach"):
        autograd.backward(context, [old.sum()])
    with mock.patch.object(contexts, "MAX_CONTEXTS", 0), pytest.raises(ash.PeerError, match="open"):
        autograd.context().__enter__()
    assert_all_is_freed()


@rpc.expose
def call_on_later(to, x):
    time.sleep(0.2)
    return rpc.rpc_sync(to, squash, (x,))


@on_caller(3)
def test_a_call_that_outlives_its_context_leaves_nothing():
    with autograd.context():
        future = rpc.rpc_async(1, call_on_later, (2, torch.ones(1, requires_grad=True)))
    assert future.wait() == squash(torch.ones(1))
    assert_all_is_freed()


def lose_a_worker(rank, victim):
    with pytest.raises(ash.PeerError, match="shutdown could not"), started(rank):
        if rank == 0:
            with autograd.context() as context:
                x = torch.ones(1, requires_grad=True)
                loss = fail_later(x, "die", [1, 2, 1, victim]).sum()
                with pytest.raises(ash.PeerError, match="w2"):
                    autograd.backward(context, [rpc.rpc_sync(1, squash, (loss,))])
        eventually(lambda: worker.running().members.departed and not leftovers())
    return True


@pytest.mark.parametrize("victim", [0, 2], ids=["its owner", "another"])
def test_a_death_in_a_backward_pass_frees_the_context(victim):
    with Job(3) as job:
        outcomes = job.run(lose_a_worker, victim, may_die=True)
    assert outcomes == [DIED if rank == victim else True for rank in range(3)]


@rpc.expose
class Slow(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(4, 4)

    def forward(self, x):
        return super().forward(x * slow_one(x.device))


@on_accelerators(2)
@pytest.mark.parametrize("is_mapped", [False, True])
def test_on_accelerators(rank, is_mapped):
    count = torch.accelerator.device_count()
    here, there = (torch.device(DEVICE, each % count) for each in (rank, 1 - rank))
    maps = {f"w{1 - rank}": {here: there}} if is_mapped else {f"w{rank}": {here: here}}
    first, second, x = Slow(), Slow(), torch.randn(3, 4)
    second(first(first(x))).sum().backward()
    torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.1).step()
    with started(rank, device_maps=maps, expose=[torch.optim.SGD]):
        own, remote = Slow().to(here), rpc.RemoteModule(f"w{1 - rank}/{there}", Slow)
        refs = [*map(rpc.RRef, own.parameters()), *remote.remote_parameters()]
        optimizer = rpc.DistributedOptimizer(torch.optim.SGD, refs, lr=0.1)
        torch.accelerator.synchronize()
        with torch.Stream(here), autograd.context() as context:
            y = own(own(x.to(here)))
            autograd.backward(context, [remote(y if is_mapped else y.cpu()).sum()])
            optimizer.step(context)
            torch.testing.assert_close(own.weight.cpu(), first.weight)
        found = rpc.rpc_sync(1 - rank, weight_on_the_cpu, (remote.get_module_rref(),))
        torch.testing.assert_close(found, second.weight)


@rpc.expose
def weight_on_the_cpu(ref):
    return ref.local_value().weight.detach().cpu()
