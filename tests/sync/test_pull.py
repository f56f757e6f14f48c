"""Weight sync between separately started jobs."""

import math
import os
import random
import signal
import threading
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import anyshard as ash
from anyshard import Replicate, Shard
from anyshard.move.packing import Packer
from anyshard.rules import Ignore, Rename, Transpose
from anyshard.sync import pull as pulls
from tests.support import oracle
from tests.support.jobs import DIED, TRANSPORTS, Job
from tests.support.rule_cases import RULES, two_models
from tests.support.sync_jobs import jobs, kept, together, weights
from tests.support.tensors import assert_holds, from_oracle, ramp

both_transports = pytest.mark.parametrize("transport", TRANSPORTS)


def kept_end(kind, address):
    if kind not in kept:
        kept[kind] = kind(address)
    return kept[kind]


def publish(rank, address, version, wait_for=1, **options):
    state = weights(version, Shard(0))
    kept_end(ash.Publisher, address).publish(state, version, wait_for=wait_for, **options)
    for tensor in state.values():  # training goes on
        tensor.zero_()
    return kept[ash.Publisher].bytes_sent


def pull(rank, address, placement=Shard(1), **options):  # noqa: B008
    state = weights(0, placement)
    try:
        version = kept_end(ash.Subscriber, address).pull(state, max_buffer_bytes=2048, **options)
    except ash.AnyshardError as error:
        return type(error).__name__, error.touched, str(error)
    assert ash.fingerprint(state) == ash.fingerprint(weights(version, Replicate()))
    return version


def poll(rank, address):
    return kept_end(ash.Subscriber, address).poll()


def close(rank):
    while kept:
        kept.popitem()[1].close()


def random_state(fulls, seed, partial):
    rng, world = random.Random(seed), dist.get_world_size()
    return {
        key: from_oracle(
            full,
            oracle.random_sharding(rng, full.shape, oracle.random_mesh(rng, world), partial),
            rng.choice([torch.float32, torch.float64, torch.float16]),
            strided=rng.random() < 0.3,
        )
        for key, full in fulls.items()
    }


def random_models(seed):
    rng, (old, new) = random.Random(seed), two_models()
    shapes = [oracle.random_shape(rng) for _ in range(12)]
    more = {f"t{i}": (np.arange(math.prod(s)) % 99.0).reshape(s) for i, s in enumerate(shapes)}
    return old | more, new | more


def publish_random(rank, address):
    with ash.Publisher(address) as publisher:
        for seed in range(6):
            publisher.publish(random_state(random_models(seed)[0], seed, seed % 2), wait_for=1)


def pull_random(rank, address):
    with ash.Subscriber(address) as subscriber:
        for seed in range(6):
            fulls = random_models(seed)[1]
            state = random_state(
                {k: np.full(v.shape, -1.0) for k, v in fulls.items()}, -seed, False
            )
            assert subscriber.pull(state, rules=RULES, verify=seed % 2 == 0) == seed
            for key, full in fulls.items():
                assert_holds(state[key], full)


@both_transports
def test_any_shardings_rules_and_casts(address, transport):
    with jobs(2, 4, transport=transport) as (trainer, server):
        together((server, pull_random, address), (trainer, publish_random, address))


def count_plans(rank):
    kept["spy"] = mock.patch.object(pulls, "PullPlan", wraps=pulls.PullPlan).start()


def plans_made(rank):
    return kept["spy"].call_count


@both_transports
def test_versions_snapshots_and_late_joiners(address, transport):
    with jobs(2, 2, 1, transport=transport) as (trainer, server, actor):
        server.run(count_plans)
        assert server.run(poll, address) == [False] * 2
        assert together((server, pull, address), (trainer, publish, address, 7))[0] == [7, 7]
        for version in (8, 9):
            trainer.run(publish, address, version, wait_for=None)
        assert server.run(poll, address) == [True] * 2
        assert together((server, pull, address), (actor, pull, address)) == [[9, 9], [9]]
        assert server.run(poll, address) == [False] * 2
        for kind, touched, text in server.run(pull, address, timeout=0.2):
            assert (kind, touched) == ("PeerTimeoutError", False) and "nothing new" in text
        steps = (trainer, publish, address, 10, 2), (server, pull, address), (actor, pull, address)
        assert together(*steps)[1:] == [[10, 10], [10]]
        assert server.run(plans_made) == [1, 1]
        trainer.run(close)
        trainer.run(publish, address, 2, wait_for=None)  # as after a restart from a checkpoint
        assert server.run(pull, address) == [2, 2]


@pytest.mark.parametrize("replicas", [1, 3])
def test_between_hosts_the_publisher_sends_each_byte_once(address, replicas):
    with jobs(2, replicas, transport="c10d") as (trainer, server):
        sent, _ = together((trainer, publish, address, 1), (server, pull, address, Replicate()))
        assert sum(sent) == 4 * (64 * 64 + 15)


def subscribe_to_different_addresses(rank):
    with pytest.raises(ash.MismatchError, match="address"):
        ash.Subscriber(f"tcp://127.0.0.1:{1 + rank}")
    assert "anyshard-channel" not in [thread.name for thread in threading.enumerate()]


def test_a_subscriber_that_is_refused_leaves_no_thread():
    with Job(2) as job:
        job.run(subscribe_to_different_addresses)


def publish_to_a_misfit(rank, address, text):
    with pytest.raises(ash.MismatchError, match=text):
        publish(rank, address, 1)
    assert kept[ash.Publisher].bytes_sent == 0


def pull_as_a_misfit(rank, address, text, shapes):
    state = {key: torch.zeros(shape) for key, shape in shapes.items()}
    with pytest.raises(ash.MismatchError, match=text) as caught:
        kept_end(ash.Subscriber, address).pull(state)
    assert not caught.value.touched and not state["a"].any()


def pull_a_part(rank, address):
    kept[ash.Subscriber].pull(state := {"a": torch.zeros(64, 64)}, strict=False)
    assert torch.equal(state["a"], ramp(64, 64))


def publish_in_vain(rank, address):
    with pytest.raises(TimeoutError, match="only 0 of 1"):
        publish(rank, address, 1, timeout=0.1)
    with pytest.raises(ash.MismatchError, match="version - rank 0: 0; rank 1: 1"):
        publish(rank, address, rank)


def test_misfits_are_reported_on_both_sides_before_any_byte_moves(address):
    misfits = {
        r"'b' has shape \(5, 3\).*\(3, 5\)": {"b": (3, 5)},
        "'c'.*has no source": {"b": (5, 3), "c": ()},
        r"no place.*\n.*'b'": {},
    }
    with jobs(2, 1) as (trainer, server):
        for text, shapes in misfits.items():
            server.start(pull_as_a_misfit, address, text, {"a": (64, 64), **shapes})
            trainer.run(publish_to_a_misfit, address, text)
            server.finish()
        together((trainer, publish, address, 1), (server, pull_a_part, address))
        trainer.run(publish_in_vain, address)


def sabotage(rank, victim, method, fault):
    """From its fifth message on, `victim` is killed or stopped, or corrupts what it handles."""
    calls, original = [], getattr(Packer, method)

    def faulty(self, message, buffer):
        calls.append(None)
        if len(calls) > 4 and fault:
            os.kill(os.getpid(), fault)
        original(self, message, buffer)
        if len(calls) > 4 and not fault:
            buffer[0] ^= 1

    if rank == victim:
        mock.patch.object(Packer, method, faulty).start()
        mock.patch.object(Packer, "in_place", return_value=None).start()


def test_verify_catches_corruption(address):
    with jobs(2, 2) as (trainer, server):
        trainer.run(sabotage, 1, "pack", None)
        trainer.run(publish, address, 1, wait_for=None)
        for kind, touched, text in server.run(pull, address, verify=True):
            assert (kind, touched) == ("MismatchError", True) and "not what was sent" in text


@both_transports
@pytest.mark.parametrize("victim", [0, 1])
def test_killing_a_subscriber_in_mid_transfer_does_not_stop_training(address, transport, victim):
    with jobs(2, 2, 2, transport=transport) as (trainer, doomed, restarted):
        doomed.run(sabotage, victim, "unpack", signal.SIGKILL)
        trainer.start(publish, address, 3)
        doomed.start(pull, address)
        outcomes = doomed.finish(timeout=30, may_die=True)
        assert outcomes[victim] == DIED and outcomes[1 - victim][:2] == ("PeerError", True)
        assert restarted.run(pull, address) == [3, 3]
        trainer.finish()
        trainer.run(close)


@both_transports
@pytest.mark.parametrize("victim", [0, 1])
def test_killing_the_publisher_in_mid_transfer_is_an_error_until_a_successor(
    address, transport, victim
):
    with jobs(2, 2, 1, transport=transport) as (doomed, server, successor):
        doomed.run(sabotage, victim, "pack", signal.SIGKILL)
        doomed.run(publish, address, 5, wait_for=None)
        server.start(pull, address)
        for kind, touched, text in server.finish(timeout=30):
            assert (kind, touched) == ("PeerError", True) and "publisher" in text
        doomed.close()
        assert together((successor, publish, address, 4), (server, pull, address))[1] == [4, 4]


def test_a_waiting_subscriber_hears_of_the_publishers_death(address):
    with jobs(1, 2) as (trainer, server):
        together((trainer, publish, address, 1), (server, pull, address))
        server.start(pull, address, timeout=600)
        trainer.close()
        for kind, touched, text in server.finish(timeout=30):
            assert (kind, touched) == ("PeerError", False) and "has died or closed" in text


def tied_layers(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(*(torch.nn.Linear(20, 20) for _ in range(3)))
    model[2].weight = model[0].weight
    return model


def publish_steps(rank, address, count):
    model = tied_layers(0)
    with ash.Publisher(address) as publisher:
        for _ in range(count):
            publisher.publish(model, wait_for=1)
            model[1].bias.data += 1


def stream(rank, address):
    expected = {f"new.{key}": t.half() for key, t in tied_layers(0).state_dict().items()}
    expected["new.1.weight"] = expected["new.1.weight"].T
    rules = [Ignore("*.bias"), Transpose("1.weight"), Rename("*", "new.*")]
    with ash.Subscriber(address) as subscriber:
        options = {"rules": rules, "dtype": torch.float16, "max_buffer_bytes": 2000}
        next(abandoned := subscriber.stream(**options))
        assert subscriber.bytes_received == 800 and subscriber.version is None
        got = dict(subscriber.stream(verify=True, **options))
        assert subscriber.version == 0
        with pytest.raises(ValueError, match="given up"):
            next(abandoned)
    torch.testing.assert_close(got, {k: t for k, t in expected.items() if "bias" not in k})


def test_a_stream_of_whole_tensors(address):
    with jobs(2, 2) as (trainer, server):
        together((trainer, publish_steps, address, 1), (server, stream, address))


def stop_reading(rank, address, does_close):
    kept["stream"] = tensors = kept_end(ash.Subscriber, address).stream(max_buffer_bytes=2000)
    next(tensors)
    if does_close and rank == 0:
        tensors.close()
    elif does_close:
        with pytest.raises(ash.PeerError):
            list(tensors)


def publish_to_a_stalled_reader(rank, address):
    with pytest.raises(TimeoutError, match="still reading"):
        publish(rank, address, 1, timeout=3)


def test_a_stream_that_is_left_holds_up_nobody(address):
    with jobs(1, 2) as (trainer, server):
        trainer.start(publish, address, 1)
        server.start(stop_reading, address, True)
        server.finish(timeout=30)
        assert server.run(pull, address) == [1, 1]
        trainer.finish()
        together(
            (trainer, publish_to_a_stalled_reader, address), (server, stop_reading, address, False)
        )


def untied_into_tied(rank):
    target = dict.fromkeys("ab", torch.zeros(2))
    with ash.Publisher("tcp://127.0.0.1:0") as publisher, ash.Subscriber(publisher.address) as sub:
        publisher.publish({"a": ramp(2), "b": -ramp(2)})
        with pytest.raises(ash.MismatchError, match=r"one tied tensor(.|\n)*not touched"):
            sub.pull(target)
        publisher.publish({"a": ramp(2), "b": ramp(2)})
        sub.pull(target)
    assert torch.equal(target["a"], ramp(2))


def test_a_tied_target_takes_untied_sources_only_if_they_are_equal():
    with jobs(1) as (job,):
        job.run(untied_into_tied)


def pull_changes(rank, address):
    model, received = tied_layers(1), []
    with ash.Subscriber(address) as subscriber:
        for step in range(3):
            if step == 2:
                model[0].bias.data.zero_()
            subscriber.pull(model, skip_unchanged=True, verify=True)
            received.append(subscriber.bytes_received - sum(received))
    assert torch.equal(model[0].bias, tied_layers(0)[0].bias)
    return received


def test_unchanged_tensors_can_be_skipped(address):
    with jobs(2, 1) as (trainer, server):
        _, (received,) = together(
            (trainer, publish_steps, address, 3), (server, pull_changes, address)
        )
    assert received == [4 * (2 * 400 + 3 * 20), 80, 160]


def listen_again_after_a_fork(rank, address):
    with ash.Publisher(address):
        ready, signal_ready = os.pipe()
        if (child := os.fork()) == 0:
            os.write(signal_ready, b"!")
            signal.pause()
        os.read(ready, 1)
    try:
        with ash.Publisher(address) as successor:
            assert successor.address == address
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_forked_child_does_not_keep_the_address(address):
    with jobs(1) as (job,):
        job.run(listen_again_after_a_fork, address)


def bad_starts(rank, address):
    with pytest.raises(ValueError, match="secret"):
        ash.Publisher("tcp://0.0.0.0:0")
    with pytest.raises(ValueError, match="looks like"):
        ash.Subscriber("127.0.0.1")
    with ash.Publisher(address, secret="right") as publisher:
        with pytest.raises(ValueError, match="can't listen"):
            ash.Publisher(address)
        publisher.publish({"x": ramp(2)})
        with ash.Subscriber(address, secret="wrong") as subscriber, pytest.raises(PermissionError):
            subscriber.pull({"x": torch.zeros(2)}, timeout=600)
        if rank == 1:
            with ash.Subscriber(address, secret="right", group=ash.LOCAL) as subscriber:
                assert subscriber.pull(state := {"x": torch.zeros(2)}) == 0
            assert torch.equal(state["x"], ramp(2))
    with pytest.raises(ValueError, match="closed"):
        publisher.publish({})


def test_addresses_and_secrets(address):
    with jobs(2) as (job,):
        job.run(bad_starts, address)
