"""Many subscribing jobs: their names, who counts as served, and relays."""

import os
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch

import anyshard as ash
from anyshard import Shard
from anyshard.sync.fetch import Fetcher
from anyshard.sync.joint_job import JointJob
from anyshard.sync.protocol import Claim, Offer
from anyshard.sync.scheduler import Scheduler
from tests.support import hosts
from tests.support.engines import Engine, ends, top
from tests.support.engines import weights as engine_weights
from tests.support.jobs import DEVICE, on_devices, on_ranks
from tests.support.sync_jobs import jobs, kept, together, weights
from tests.support.tensors import ramp, sliced, world_mesh

LOOPBACK = "tcp://127.0.0.1:0"


def eventually(is_true):
    deadline = time.monotonic() + 10
    while not is_true():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def sent(pub):
    eventually(lambda: not pub._server.readers)
    return pub.bytes_sent


@contextmanager
def scheduler(count, **options):
    with ExitStack() as stack:
        pub = stack.enter_context(ash.Publisher(LOOPBACK))
        subs = (ash.Subscriber(pub.address, name=f"r{i}", **options) for i in range(count))
        yield pub, [stack.enter_context(sub) for sub in subs]


def test_describe():
    state = {
        "model": {"w": ramp(2, 3).half(), "none": None},
        "step": 12,
        "config": {"lr": 0.5, "tags": ["a"]},
    }
    with ends() as (pub, sub):
        with pytest.raises(ash.PeerTimeoutError):
            sub.describe(timeout=0.05)
        pub.publish(state | {"odd": object()}, version=3)
        found = sub.describe()
        assert (found.version, found.shapes) == (3, {"model.w": (2, 3)})
        assert found.dtypes == {"model.w": torch.float16}
        assert found.values == {"step": 12, "config": state["config"], "model.none": None}
        assert sub.poll() and sub.version is None and sent(pub) == 0


def test_a_woken_engine_pulls_its_version_again():
    with scheduler(2) as (pub, (first, second)):
        for version, subs in [(5, [first, second]), (6, [first])]:
            pub.publish(ramp(4), version)
            for sub in subs:
                sub.pull(target := torch.zeros(4))
        assert pub.subscribers == {"r0": 6, "r1": 5}
        assert first.pull(target.zero_(), again=True) == 6 and torch.equal(target, ramp(4))


def waiting(pool, pub, count):
    return pool.submit(pub.publish, {"a": ramp(4), "b": ramp(4)}, wait_for=count, timeout=30)


def test_a_stream_whose_consumer_raises_is_not_served():
    with ends(group=ash.LOCAL) as (pub, sub), ThreadPoolExecutor() as pool:
        published = waiting(pool, pub, 1)
        with pytest.raises(ZeroDivisionError):
            for _ in sub.stream():
                _ = 1 / 0
        time.sleep(0.3)
        assert not published.done()
        assert len(list(sub.stream())) == 2
        published.result()


def test_a_replica_that_reconnects_counts_once():
    with ash.Publisher(LOOPBACK, group=ash.LOCAL) as pub, ThreadPoolExecutor() as pool:
        published = waiting(pool, pub, 2)
        for name in ("same", "same", "other"):
            time.sleep(0.15)
            assert not published.done()
            with ash.Subscriber(pub.address, name=name) as sub:
                sub.pull({"a": torch.zeros(4), "b": torch.zeros(4)})
        published.result()


def test_tied_weights_are_streamed_once():
    with ends() as (pub, sub):
        pub.publish({"embed": (tied := ramp(16, 4)), "between": ramp(16), "head": tied})
        for name, whole in sub.stream(max_buffer_bytes=1024):
            assert torch.equal(whole, ramp(16) if name == "between" else tied)
            whole.zero_()
        assert sub.bytes_received == 4 * 80


@on_ranks(4, transports=["auto"])
def test_errors_name_the_subscribers_own_ranks(rank):
    with ends() as (pub, sub):
        pub.publish({"w": ramp(4)})
        with pytest.raises(ash.MismatchError, match=r"subscriber's ranks (0, 1, 2, 3|0 to 3)"):
            sub.pull({"w": torch.zeros(4), "extra": torch.zeros(2)})


@pytest.mark.parametrize("count", [1, 2, 8, 1000])
def test_the_publisher_serves_one_job_and_the_rest_double(count):
    (hub := Scheduler()).open(Offer(1, 0))
    for member in [hub.join(Claim(str(i), None, 8, kind="alike")) for i in range(count)]:
        hub.owe(member, 0)
    turns, claims, sources = 0, 0, Counter()
    while due := list(dict.fromkeys(hub.due())):
        turns, claims = turns + 1, claims + len(due)
        sources.update(hub.choose(member).relay for member in due)
        for member in due:
            hub.finish(member, holds=True)
        hub.open(Offer(1 + turns, turns))  # which holds up nobody
    assert (sources[None], claims, turns) == (1, count, 1 + (count - 1).bit_length())
    assert not hub.is_busy()


@pytest.mark.parametrize("wait_for", [1, None])
def test_every_waiting_replica_gets_the_last_version_of_a_publisher_that_closes(wait_for):
    def pull_and_leave(sub):
        with sub:
            return sub.pull(torch.zeros(1 << 20), timeout=30, max_buffer_bytes=1 << 16)

    def once_all_have_asked(*args):
        members = list(pub._hub._members.values())
        eventually(lambda: asked.is_set() or all(each.awaits or each.pulls for each in members))
        asked.set()
        return make_room(*args)

    asked, make_room = threading.Event(), Fetcher._make_room
    with scheduler(4, group=ash.LOCAL) as (pub, subs), ThreadPoolExecutor(4) as pool:
        pulls = [pool.submit(pull_and_leave, sub) for sub in subs]
        eventually(lambda: len(pub._hub._members) == 4)
        with mock.patch.object(Fetcher, "_make_room", once_all_have_asked):
            pub.publish(ramp(1 << 20), 7, wait_for=wait_for)
            assert asked.wait(10)
            pub.close()
            assert [each.result() for each in pulls] == [7] * 4


def test_relays_skip_what_is_unchanged():
    state = {"base": ramp(1000), "adapter": ramp(10)}
    targets = [{key: torch.zeros_like(each) for key, each in state.items()} for _ in range(2)]
    with scheduler(2) as (pub, subs):
        for _ in range(3):
            pub.publish(state | {"adapter": state["adapter"].add_(1)})
            for sub, target in zip(subs, targets, strict=True):
                sub.pull(target, skip_unchanged=True)
                assert ash.fingerprint(target) == ash.fingerprint(state)
        assert subs[0].bytes_received == subs[1].bytes_received == sent(pub) < 4200


def test_a_weight_that_cannot_be_quantised_is_the_trainers_error_too():
    target = {"w": torch.zeros(2, dtype=torch.int8), "s": torch.zeros(())}
    with ends(group=ash.LOCAL) as (pub, sub), ThreadPoolExecutor() as pool:
        pulled = pool.submit(sub.pull, target, rules=[ash.rules.Quantize("w", "s")])
        with pytest.raises(ash.MismatchError, match="NaN"):
            pub.publish({"w": torch.full((2,), torch.nan)}, wait_for=1, timeout=30)
        assert "NaN" in str(pulled.exception())


def test_replicas_pass_versions_and_deltas_on():
    weight, targets = ramp(10_000), [torch.zeros(10_000) for _ in range(5)]
    with scheduler(5, group=ash.LOCAL) as (pub, subs), ThreadPoolExecutor(5) as pool:
        for version in range(4):
            weight[version] = -1
            pub.publish(weight)
            before = [sent(pub), *(sub.bytes_received for sub in subs)]
            pulls = [pool.submit(s.pull, t, delta=True) for s, t in zip(subs, targets, strict=True)]
            assert [each.result() for each in pulls] == [version] * 5
            assert all(torch.equal(target, weight) for target in targets)
            after = [sent(pub), *(sub.bytes_received for sub in subs)]
            most = max(new - old for new, old in zip(after, before, strict=True))
            assert most < (100 if version else 40_100)


@on_devices(2, transports=["auto"])
def test_sharded_replicas_with_loaders_relay(rank):
    engines = [Engine({"ab"[rank]: top}, DEVICE) for _ in range(3)]
    with scheduler(3) as (pub, subs):
        for seed in range(2):
            pub.publish(engine_weights(seed, DEVICE))
            subs[0].pull(engines[0], loader=engines[0].load_weights, strict=False)
            once = sent(pub)
            subs[1].stage(engines[1], loader=engines[1].load_weights, strict=False).commit()
            subs[0].stop_relaying()
            ash.barrier()
            subs[2].pull(engines[2], loader=engines[2].load_weights, strict=False)
            assert sent(pub) == once
            assert engines[0].values() == engines[1].values() == engines[2].values()


@on_ranks(2, transports=["auto"])
@pytest.mark.parametrize("how", ["changed", "freed", "unlike", "unwilling"])
def test_a_job_that_cannot_relay_is_passed_over(rank, how):
    mesh = world_mesh()
    first, second = (sliced(torch.zeros(4, 4), mesh, Shard(d)) for d in (int(how == "unlike"), 0))
    with scheduler(2, relay=how != "unwilling") as (pub, subs):
        pub.publish(sliced(ramp(4, 4), mesh, Shard(0)))
        subs[0].pull(first)
        if rank == 1 and how == "changed":
            first.to_local()[0, 0] += 1
        if rank == 1 and how == "freed":
            first.to_local().untyped_storage().resize_(0)
        subs[1].pull(second, timeout=20)
        assert torch.equal(second.full_tensor(), ramp(4, 4))


def pull_by_name(rank, address, name, **options):
    state = kept.setdefault("state", weights(0, Shard(1)))
    if "sub" not in kept:
        kept["sub"] = ash.Subscriber(address, name=name)
    version = kept["sub"].pull(state, max_buffer_bytes=2048, **options)
    assert ash.fingerprint(state) == ash.fingerprint(weights(version, Shard(0)))
    return version


def fail_when_serving(rank, victim, number):
    if rank == victim:
        mock.patch.object(JointJob, "carry", lambda *_: os.kill(os.getpid(), number)).start()


@pytest.mark.parametrize("victim", [0, 1])
def test_a_relay_that_dies_costs_a_retry(victim):
    with ash.Publisher(LOOPBACK) as pub, jobs(2, 2) as (relay, reader):
        pub.publish(weights(3, Shard(0)), 3)
        relay.run(pull_by_name, pub.address, "relay")
        once = sent(pub)
        relay.run(fail_when_serving, victim, signal.SIGKILL)
        assert reader.run(pull_by_name, pub.address, "reader") == [3, 3]
        assert not relay.processes[victim].is_alive() and sent(pub) == 2 * once


def test_a_relay_that_is_frozen_costs_a_retry():
    with ash.Publisher(LOOPBACK) as pub, jobs(1, 1, 1) as (relay, *readers):
        pub.publish(weights(3, Shard(0)), 3)
        relay.run(pull_by_name, pub.address, "relay")
        os.kill(relay.processes[0].pid, signal.SIGSTOP)
        steps = [(job, pull_soon, pub.address, str(i)) for i, job in enumerate(readers)]
        assert together(*steps) == [[3], [3]]


def pull_soon(rank, address, name):
    return pull_by_name(rank, address, name, timeout=4)


def pull_across(rank, address, count):
    if "sub" not in kept:
        kept["sub"] = ash.Subscriber(address, name=str(os.getpid()))
    version = kept["sub"].pull(target := torch.zeros(count))
    assert torch.equal(target, ramp(count) + version)


def publish_across(rank, address, count, version, replicas):
    """Returns the bytes that crossed this host's link."""
    if "pub" not in kept:
        kept["pub"] = ash.Publisher(address)
    before = hosts.link_bytes()
    kept["pub"].publish(ramp(count) + version, version, wait_for=replicas)
    return hosts.link_bytes() - before


@pytest.mark.integration
def test_the_trainers_link_carries_one_copy_for_any_number_of_replicas():
    count, address = 1 << 20, f"tcp://{hosts.address_of(0)}:5600"
    with hosts.on_a_switch(5) as names, hosts.jobs_on(names) as (trainer, *replicas):
        for version, alive in enumerate([replicas[:1], replicas, replicas[1:]]):
            steps = [(job, pull_across, address, count) for job in alive]
            (crossed,), *_ = together(
                (trainer, publish_across, address, count, version, len(alive)), *steps
            )
            assert 1 < crossed / (4 * count) < 1.1
            if version == 1:
                replicas[0].processes[0].kill()
