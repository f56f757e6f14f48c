"""A loader loses nothing: neither a weight that it passes over, nor what it does in Python."""

import threading

import pytest
import torch
from torch import nn

import anyshard as ash
from anyshard.rules import Ignore, Quantize
from tests.support.engines import ends
from tests.support.jobs import on_ranks


def blocks(compiled=False):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    if compiled:
        model[1] = torch.compile(model[1])
    return model


def skipping(engine, is_nosy=False):
    """A loader that passes over unknown names. A nosy one can't be traced."""

    def load(pairs):
        own = dict(engine.named_parameters())
        for name, weight in pairs:
            if (not is_nosy or weight.isfinite().all()) and name in own:
                own[name].data.copy_(weight)

    return load


def assert_same(engine, trainer):
    assert all(map(torch.equal, engine.parameters(), trainer.parameters()))


@pytest.mark.parametrize("is_nosy", [False, True])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_compiled_block_arrives(is_compiled, is_nosy):
    trainer, engine = blocks(compiled=True), blocks(is_compiled)
    with ends() as (pub, sub):
        pub.publish(trainer)
        sub.pull(engine, loader=skipping(engine, is_nosy), verify=True)
        assert list(dict(sub.stream(again=True, unwrap=True))) == list(blocks().state_dict())
    assert_same(engine, trainer)


@pytest.mark.parametrize("is_nosy", [False, True])
@on_ranks(2, transports=["auto"])
def test_a_weight_that_no_rank_reads_while_one_is_unfilled_is_an_error(rank, is_nosy):
    torch.manual_seed(0)
    state, engine = blocks().state_dict(), blocks()
    engine[rank] = nn.Identity()  # a pipeline's stage
    load = skipping(engine, is_nosy)
    with ends() as (pub, sub):
        pub.publish(state | {"inv_freq": torch.ones(2)})
        sub.pull(engine, loader=load)
        state["1.kernel"] = state.pop("1.weight")
        pub.publish(state)
        for _ in range(2):
            with pytest.raises(ash.MismatchError, match=r"'1\.kernel', while '1\.weight'"):
                sub.pull(engine, loader=load)
        assert sub.version == 0
        sub.pull(engine, loader=load, strict=False)
        sub.pull(engine, loader=load, rules=[Ignore("*.kernel")], again=True)


def test_a_fused_parameter_that_lacks_a_part_fails_both_jobs():
    fused, errors = torch.zeros(4), []

    def load(pairs):
        fused[:2].copy_(dict(pairs)["q"])

    def pull():
        with pytest.raises(ash.MismatchError) as caught:
            sub.pull({"qk": fused}, loader=load)
        errors.append(caught.value)

    with ends() as (pub, sub):
        (thread := threading.Thread(target=pull)).start()
        with pytest.raises(ash.MismatchError, match="passes over 'k'"):
            pub.publish({"q": torch.ones(2), "k": torch.ones(2)}, wait_for=1, timeout=20)
        thread.join()
    assert not errors[0].touched and not fused.any()


def test_a_tied_weight_may_be_read_under_either_name():
    tied, engine = torch.ones(2, 2), blocks()
    with ends() as (pub, sub):
        pub.publish({"0.weight": tied, "head.weight": tied})
        sub.pull(engine, loader=skipping(engine))
    assert engine[0].weight.eq(1).all()


class Server:
    def __init__(self, effect):
        self.model, self.effect = blocks(), effect
        self.cache, self.loads, self.plan = {}, 0, None

    def load(self, pairs):
        own = dict(self.model.named_parameters())
        for name, weight in pairs:
            own[name].data.copy_(weight)
            self.effect(self, name)


EFFECTS = {
    "counting": (lambda s, name: setattr(s, "loads", s.loads + 1), lambda s, old: s.loads > old),
    "clearing": (lambda s, name: s.cache.clear(), lambda s, old: not s.cache),
    "popping": (lambda s, name: s.cache.pop(name, None), lambda s, old: not s.cache),
    "replacing": (lambda s, name: setattr(s, "cache", {}), lambda s, old: not s.cache),
    "resetting": (lambda s, name: setattr(s, "plan", None), lambda s, old: s.plan is None),
}


@pytest.mark.parametrize("name", EFFECTS)
def test_what_a_loader_does_in_python_is_done_at_every_pull(name):
    effect, has_happened = EFFECTS[name]
    server = Server(effect)
    with ends() as (pub, sub):
        for step in range(4):
            pub.publish(trainer := blocks())
            staged = sub.stage(server.model, loader=server.load) if step % 2 == 0 else None
            server.cache["1.bias"], server.plan, before = "stale", "stale", server.loads
            staged.commit() if staged else sub.pull(server.model, loader=server.load)
            assert has_happened(server, before)
            assert_same(server.model, trainer)


@pytest.mark.parametrize("dtype", [torch.float8_e8m0fnu, torch.uint8])
def test_a_loader_that_would_round_a_rules_scales_is_refused(dtype):
    engine = {
        "weight": torch.zeros(4, 4).to(torch.float8_e4m3fn),
        "scale": torch.ones(4, 1).to(dtype),
    }

    def load(pairs):
        for name, weight in pairs:
            engine[name].copy_(weight)

    with ends() as (pub, sub):
        pub.publish({"weight": torch.randn(4, 4)})
        with pytest.raises(ash.AnyshardError, match="would round the scales 'scale'"):
            sub.pull(
                engine,
                loader=load,
                rules=[Quantize("weight", "scale", block=(1, 4), dtype=torch.float8_e4m3fn)],
            )
    assert not engine["weight"].float().any()
