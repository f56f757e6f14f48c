"""`pull(loader=...)` gives what streaming everything through the loader would."""

import ctypes
import random
import threading
from contextlib import suppress

import pytest
import torch

import anyshard as ash
from anyshard import Shard
from anyshard.rules import Quantize, Rename
from tests.support.engines import Engine, ends, top, weights
from tests.support.jobs import DEVICE, on_devices, on_ranks
from tests.support.tensors import sliced, world_mesh

EVERYTHING = 4 * (48 + 48 + 6 + 1)


def follow(pub, sub, steps, device="cpu", spread=lambda state: state):
    """Returns the bytes of the last of three pulls, and the engine."""
    engine, oracle = Engine(steps, device), Engine(steps, device)
    for seed in range(3):
        pub.publish(spread(weights(seed, device)))
        before = sub.bytes_received
        if seed == 1:
            staged = sub.stage(engine, loader=engine.load_weights, strict=False)
            assert engine.values() == oracle.values()
            staged.commit()
        else:
            sub.pull(engine, loader=engine.load_weights, verify=True, strict=False)
        oracle.load_weights(weights(seed, device).items())
        assert engine.values() == oracle.values()
    return sub.bytes_received - before, engine


def on_a_thread(engine, weight):
    def copy():
        with suppress(ash.AnyshardError):
            engine.z.copy_(weight)

    (thread := threading.Thread(target=copy)).start()
    thread.join()


# Each with how many elements travel. The weights are float32, and `y` is bfloat16.
COPIES = {
    "a slice": ({"a": top}, 24),
    "fused": ({"a": lambda e, w: e.x[:8].copy_(w), "b": lambda e, w: e.x[8:].copy_(w)}, 96),
    "transposed and cast": ({"a": lambda e, w: e.y.copy_(w.t().contiguous().to(e.y.dtype))}, 24),
    "into a transposed view": ({"a": lambda e, w: e.y.t()[2:4].copy_(w.chunk(4)[1])}, 6),
    "assigned": ({"a": lambda e, w: e.x.__setitem__(3, w[5])}, 6),
    "interleaved": (
        {"a": lambda e, w: e.x[::2].copy_(w), "b": lambda e, w: e.x[1::2].copy_(w)},
        96,
    ),
    "heads permuted": (
        {"a": lambda e, w: e.x[:8].copy_(w.view(2, 2, 2, 6).transpose(1, 2).reshape(8, 6))},
        48,
    ),
    "joined": ({"a": lambda e, w: e.x[:2].copy_(torch.cat([w[7:], w[:1]]))}, 12),
    "padded": ({"a": lambda e, w: (e.x[:8].copy_(w), e.x[8:].fill_(0))}, 48),
    "twice": ({"c": lambda e, w: (e.z.copy_(w), e.x[0].copy_(w))}, 12),
    "tied": ({"a": lambda e, w: e.x[:8].copy_(w), "b": lambda e, w: e.x[:8].copy_(w)}, 48),
    "scalar and empty": (
        {"s": lambda e, w: e.z[:1].copy_(w.view(1)), "none": lambda e, w: e.x[:0, :3].copy_(w)},
        1,
    ),
    "nothing": ({}, 0),
}
MIXED = {
    "computed": ({"a": top, "c": lambda e, w: e.z.copy_(w + 1)}, 30),
    "added": ({"a": top, "c": lambda e, w: e.z.add_(w)}, 30),
    "broadcast": ({"a": top, "c": lambda e, w: e.x[8:].copy_(w)}, 30),
    "rounded": ({"a": top, "c": lambda e, w: e.z.copy_(w.half())}, 30),
    "changed in place": ({"a": top, "c": lambda e, w: e.z.copy_(w.mul_(2))}, 30),
    "outside the state": ({"a": top, "c": lambda e, w: e.hidden.copy_(w)}, 30),
    "kept": ({"a": top, "c": lambda e, w: setattr(e, "other", w)}, 30),
    "new data": ({"a": top, "c": lambda e, w: setattr(e.other, "data", w)}, 30),
    "derived": ({"a": top, "last": lambda e: e.hidden.copy_(e.x.sum(0))}, 24),
    "derived anew": ({"a": top, "last": lambda e: setattr(e, "other", e.x.sum(0))}, 24),
    "scaled afterwards": ({"a": top, "last": lambda e: e.x.mul_(2)}, 48),
    "read before": ({"a": lambda e, w: (e.z.copy_(e.x[0]), top(e, w))}, 48),
    "overlapping": ({"a": lambda e, w: e.x[:8].copy_(w), "b": lambda e, w: e.x[4:12].copy_(w)}, 96),
    "cleared first": ({"a": lambda e, w: (e.x.zero_(), top(e, w))}, 48),
}
OPAQUE = {
    "branching": {"a": top, "s": lambda e, w: e.z.fill_(1 if w.item() > 0 else 2)},
    "through a list": {"a": top, "c": lambda e, w: e.z.copy_(e.z.new_tensor(w.tolist()))},
    "branching on the target": {"a": top, "last": lambda e: e.x[0, 0] > 0 and e.z.add_(1)},
    "masked": {"a": top, "c": lambda e, w: e.z[:1].fill_(len(w[w > 0]))},
    "by address": {"a": top, "last": lambda e: ctypes.memmove(e.z.data_ptr(), e.x.data_ptr(), 24)},
    "swapping": {"c": lambda e, w: torch.utils.swap_tensors(e.other, w * 2)},
    "on a thread": {"a": top, "c": on_a_thread},
}


@pytest.mark.parametrize("name", COPIES)
def test_a_loader_that_only_copies_runs_once(name):
    with ends() as (pub, sub):
        received, engine = follow(pub, sub, COPIES[name][0])
    assert engine.calls == 1 and 0 <= received - 4 * COPIES[name][1] < 200


@pytest.mark.parametrize("name", MIXED)
def test_only_what_a_loader_works_on_is_streamed(name):
    with ends() as (pub, sub):
        assert follow(pub, sub, MIXED[name][0])[0] == 4 * MIXED[name][1]


@pytest.mark.parametrize("name", OPAQUE)
def test_everything_is_streamed_if_nothing_can_be_proved(name, caplog):
    with ends() as (pub, sub):
        assert follow(pub, sub, OPAQUE[name])[0] >= EVERYTHING
    assert caplog.text.count("every tensor is streamed") == 1


@on_devices(3, transports=["auto"])
def test_each_rank_may_have_any_loader(rank):
    rng, mesh = random.Random(rank), world_mesh(device=DEVICE)
    choices = [steps for steps, _ in (COPIES | MIXED).values()] + list(OPAQUE.values())[:4]

    def spread(state):
        return {key: sliced(t, mesh, Shard(0)) if t.ndim else t for key, t in state.items()}

    with ends() as (pub, sub):
        for _ in range(8):
            first, second = rng.sample(choices, 2)
            with torch.inference_mode(rng.random() < 0.3):
                follow(pub, sub, first | second, DEVICE, spread)


def test_a_loader_that_drops_a_cache_is_called_at_every_pull():
    engine = Engine({"a": top, "last": lambda e: setattr(e, "packed", None)})
    with ends() as (pub, sub):
        for seed in range(3):
            pub.publish(weights(seed))
            sub.pull(engine, loader=engine.load_weights, strict=False)
            assert engine.packed is None
            engine.packed = engine.x.t().contiguous()
        assert sub.bytes_received == 3 * 4 * 24


def test_a_trace_undoes_the_loaders_assignments_and_no_others():
    def serve(engine):
        (thread := threading.Thread(target=setattr, args=(engine, "other", mark))).start()
        thread.join()

    state, mark, engine = weights(0), torch.ones(1), Engine({"a": top, "last": serve})
    with ends() as (pub, sub):
        pub.publish(weights(1))
        sub.stage(engine, loader=engine.load_weights, strict=False)
        assert engine.other is mark
        engine = Engine({"c": lambda e, w: torch.from_numpy(array).copy_(w[1:])})
        array = engine.z.numpy()[1:]
        sub.stage(engine, loader=engine.load_weights, again=True, strict=False)
        assert (engine.z == 7).all()
        staged = sub.stage(state, loader=state.update, again=True)
        assert ash.fingerprint(state) == ash.fingerprint(weights(0))
        staged.commit()
        assert ash.fingerprint(state) == ash.fingerprint(weights(1))


def test_it_learns_again_when_anything_changes():
    engine = Engine({"a": lambda e, w: e.x[: len(w)].copy_(w)})
    with ends() as (pub, sub):

        def pull(state, calls, **options):
            pub.publish(state)
            sub.pull(engine, loader=engine.load_weights, **options)
            (weight,) = state.values()
            assert engine.calls == calls and torch.equal(engine.x[: len(weight)], weight)

        pull({"a": torch.randn(8, 6)}, 1)
        pull({"a": torch.randn(8, 6)}, 1, delta=True)
        pull({"a": torch.randn(9, 6)}, 2)
        engine.x.data = torch.zeros(16, 6)
        pull({"a": torch.randn(9, 6)}, 3)
        pull({"b": torch.randn(9, 6)}, 4, rules=[Rename("b", "a")])


def test_a_loader_takes_what_rules_quantise():
    target = {"w": torch.zeros(4, 6, dtype=torch.int8), "s": torch.zeros(4, 1)}
    rules = [Quantize("w", "s", (1, -1), torch.int8)]

    def load(pairs):
        for key, weight in pairs:
            target[key].copy_(weight[4:])

    with ends() as (pub, sub):
        pub.publish({"w": weights(0)["a"]})
        sub.pull(target, loader=load, rules=rules)
        assert sub.bytes_received < 100
        for key, whole in sub.stream(rules=rules, again=True):
            assert torch.equal(target[key], whole[4:])


@on_ranks(2, transports=["auto"])
def test_a_loader_that_raises_on_one_rank_fails_the_pull_on_all(rank):
    engine = Engine({"a": top, "c": lambda e, w: e.z.copy_(w[: 6 - rank])})
    with ends() as (pub, sub):
        pub.publish(weights(0))
        with pytest.raises(RuntimeError if rank else ash.PeerError, match="must match the size"):
            sub.pull(engine, loader=engine.load_weights, strict=False)
        assert sub.version is None
        follow(pub, sub, {"a": top})


def test_a_loader_sees_the_modules_own_classes():
    model = torch.nn.Module()
    model.layer = torch.nn.Linear(2, 2, bias=False)

    def load_weights(pairs):
        for _, weight in pairs:
            is_transposed = type(model.layer) is torch.nn.Linear
            model.layer.weight.data.copy_(weight.t() if is_transposed else weight)

    with ends() as (pub, sub):
        pub.publish({"weight": torch.tensor([[1.0, 2.0], [3.0, 4.0]])})
        sub.pull(model, loader=load_weights)
    assert model.layer.weight.tolist() == [[1, 3], [2, 4]]
    assert type(model) is torch.nn.Module and "__setattr__" not in vars(torch.nn.Linear)
