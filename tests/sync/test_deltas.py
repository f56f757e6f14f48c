"""`delta=True`, and staging."""

import random
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import anyshard as ash
from anyshard import Replicate, Shard
from anyshard.move import delta_codec
from anyshard.sync.joint_job import JointJob
from tests.support.engines import ends
from tests.support.jobs import DEVICE, on_devices
from tests.support.random_layouts import anyhow, assert_same, blank
from tests.support.tensors import bits, ramp, scattered, sliced, world_mesh


@given(st.sampled_from([1, 2, 4, 8]), st.sampled_from([0, 1, 9, 70_000]), st.floats(0, 1))
def test_a_patch_is_exact_and_never_much_longer_than_the_bytes(itemsize, count, share):
    rng = np.random.default_rng(count)
    old = rng.integers(0, 256, count * itemsize, dtype=np.uint8)
    new = old ^ (rng.random(old.size) < share**3).astype(np.uint8)
    patch = delta_codec.encode(new, old, itemsize)
    delta_codec.apply(bytearray(patch), old)
    assert (old == new).all() and len(patch) <= len(new) + 8


def received(sub, *args, **options):
    before = sub.bytes_received
    sub.pull(*args, delta=True, **options)
    return sub.bytes_received - before


@on_devices(2)
def test_only_changed_elements_travel(rank):
    torch.manual_seed(0)
    mesh, full = world_mesh(device=DEVICE), torch.randn(256, 256).bfloat16().float()
    target = sliced(torch.zeros(256, 256, dtype=torch.bfloat16), mesh, Shard(1))
    with ends() as (pub, sub):

        def share(versions=1, changed=0.02, end=sub):
            for _ in range(versions):
                full[torch.rand(256, 256) < changed] *= 2
                pub.publish(sliced(full * (1 + random.random() / 2**12), mesh, Shard(0)))
            count = received(end, target, max_buffer_bytes=1 << 16, verify=True)
            assert torch.equal(target.full_tensor().cpu(), full.bfloat16())
            return count / (256 * 256)

        assert share() >= 1
        assert share() < 0.05
        assert share(changed=0) < 0.01  # what the cast drops is no change
        assert 0.08 < share(versions=3) < 0.15
        target.to_local()[0, 0] = 5
        assert 0.05 < share() < 0.6
        with ash.Subscriber(pub.address) as restarted:
            share(end=restarted)
            assert share(end=restarted) < 0.05
        assert 0.3 < share(changed=0.3) < 1.01


@on_devices(3, transports=["auto"])
def test_any_shardings_and_any_bits(rank):
    rng = random.Random(0)
    odd = torch.tensor([0.0, -0.0, torch.nan, torch.inf, 1e-40] * 3)
    fulls = {"odd": odd, "long": ramp(7, 9).long(), "flags": ramp(5) > 2, "one": ramp().double()}
    fulls |= {"none": ramp(0, 2), "complex": ramp(3, 4) * 1j}
    with ends() as (pub, sub):
        for step in range(8):
            if step % 4 == 0:
                target = anyhow(rng, blank(fulls))
            fulls = {k: t.roll(1) if rng.random() < 0.6 else t for k, t in fulls.items()}
            pub.publish(anyhow(random.Random(step // 3), fulls))
            sub.pull(target, delta=True, max_buffer_bytes=2048)
            assert_same(target, fulls)


def test_a_target_that_is_wider_than_what_travels_is_still_exact():
    target, weight = scattered(torch.zeros(4, 4)), torch.randn(4, 4).bfloat16()
    with ends() as (pub, sub):
        pub.publish(weight)
        for _ in range(2):
            sub.pull(target, delta=True, again=True)
            assert bits(target) == bits(weight.float())
            target *= 1 + 2**-20


def test_the_publisher_keeps_one_copy_for_subscribers_with_the_same_needs():
    with ash.Publisher("tcp://127.0.0.1:0") as pub:
        subs = {ash.Subscriber(pub.address): torch.zeros(1000) for _ in range(3)}
        for step in range(4):
            pub.publish(ramp(1000) + step)
            for sub, target in subs.items():
                sub.pull(target, delta=True)
        assert sum(kept.nbytes for kept in pub._server._known.values()) == 4000
        for sub in subs:
            sub.close()


@on_devices(2, transports=["auto"])
@pytest.mark.parametrize("options", [{}, {"device": "cpu", "delta": True, "verify": True}])
def test_a_staged_version_is_committed_with_no_publisher(rank, options):
    mesh = world_mesh(device=DEVICE)
    target = {"w": sliced(torch.zeros(5, 4), mesh, Shard(1)), "b": torch.zeros(3, device=DEVICE)}
    fulls = {"w": ramp(5, 4), "b": ramp(3)}
    with ash.Publisher("tcp://127.0.0.1:0") as pub:
        sub = ash.Subscriber(pub.address, name="one")
        pub.publish(
            {"w": sliced(fulls["w"], mesh, Shard(0)), "b": sliced(ramp(3), mesh, Replicate())}, 4
        )
        staged = sub.stage(target, **options)
        assert (staged.version, sub.version, sub.poll(), pub.subscribers) == (4, None, False, {})
    assert not target["w"].full_tensor().any()
    assert staged.commit() == sub.version == 4
    assert_same(target, fulls)
    with pytest.raises(ash.AnyshardError, match="committed already"):
        staged.commit()
    sub.close()


def test_a_failure_before_the_commit_leaves_the_old_version_whole():
    target, carry = torch.zeros(9), JointJob.carry

    def failing(*args):
        carry(*args)
        raise ash.PeerError("the link broke")

    with ends() as (pub, sub):
        pub.publish(ramp(9))
        sub.pull(target)
        pub.publish(-ramp(9))
        with mock.patch.object(JointJob, "carry", failing), pytest.raises(ash.PeerError) as caught:
            sub.stage(target)
        assert not caught.value.touched and sub.version == 0 and torch.equal(target, ramp(9))
        assert sub.stage(target).commit() == 1 and torch.equal(target, -ramp(9))


def test_commits_that_would_be_wrong_are_refused():
    target = {"w": torch.zeros(9)}
    with ends() as (pub, sub):
        pub.publish({"w": ramp(9)})
        first = sub.stage(target)
        pub.publish({"w": -ramp(9)})
        second, third = sub.stage(target), sub.stage(target, again=True)
        target["w"] = torch.zeros(9)
        assert second.commit() == 1 and torch.equal(target["w"], -ramp(9))
        with pytest.raises(ash.AnyshardError, match="was staged before version 1"):
            first.commit()
        target["w"] = torch.zeros(3, 3)
        with pytest.raises(ash.AnyshardError, match="other tensors"):
            third.commit()
