"""`Publisher.serving`, tied tensors, merges, and pulls within the trainer's own job."""

import types
from unittest import mock

import pytest
import torch

import anyshard as ash
from anyshard.state.lora_layers import LoraTensors
from anyshard.sync import contents
from anyshard.sync.same_job import SameJobPublisher
from tests.support.engines import ends
from tests.support.jobs import DEVICE, on_accelerators, on_ranks
from tests.support.tensors import ramp, sliced, world_mesh


@on_ranks(2, transports=("auto",))
def test_an_error_in_the_block_is_raised_on_every_rank(rank):
    source, target = {"w": ramp(4, 4)}, {"w": torch.zeros(4, 4)}
    with ends() as (pub, sub):
        with pytest.raises(Exception, match="the engine is down"), pub.serving(source):
            if rank == 1:
                raise ConnectionError("the engine is down")
        assert not sub.poll()
        with pub.serving(source, 7):
            assert sub.pull(target) == 7
        with pytest.raises(ash.PeerTimeoutError):
            sub.pull(target, timeout=0.1, again=True)
    assert torch.equal(target["w"], source["w"])


@on_ranks(2, transports=("auto",))
def test_four_bit_weights_are_pulled_only_into_a_model_with_their_scales(rank):
    def quantised(scale, seed):
        torch.manual_seed(seed)
        model = torch.nn.Linear(4, 4)
        model.weight.quant_state = types.SimpleNamespace(absmax=torch.full((2,), scale))
        return ash.fully_shard(model, mesh=world_mesh())

    source, target = quantised(1.0, seed=0), quantised(1.0, seed=1)
    refusal = pytest.raises(ash.MismatchError, match=r"(?s)without their scales.*'weight'")
    with refusal, ends() as (pub, sub), pub.serving(source):
        sub.pull(quantised(2.0, seed=1))
    with ends() as (pub, sub), pub.serving(source):
        sub.pull(target)
    assert ash.fingerprint(target) == ash.fingerprint(source)


def test_tensors_that_an_engine_ties_must_be_equal():
    state, target = {"embed": ramp(4, 4), "head": ramp(4, 4), "bias": ramp(4)}, torch.zeros(4, 4)

    def load(pairs):
        target.copy_(dict(pairs)["embed"])

    with (
        ash.Publisher("tcp://127.0.0.1:0") as pub,
        ash.Subscriber(pub.address, tied=["*"]) as sub,
    ):
        pub.publish(state)
        sub.pull(target, loader=load)
        pub.publish(state | {"embed": -ramp(4, 4)})
        for pull in (lambda: sub.pull(target, loader=load), lambda: list(sub.stream())):
            with pytest.raises(ash.MismatchError, match="'embed' and 'head' are one tied tensor"):
                pull()
    assert torch.equal(target, ramp(4, 4))


def pull_a_merge_within_the_job(rank, size):
    """Each rank's engine takes a half of the columns, and a tensor that it computes on."""
    mesh = ash.init_device_mesh(DEVICE, (size,))
    weight, a, b = ramp(600, 256), ramp(2, 256) % 3, ramp(600, 2) % 5
    state = {"w": sliced(weight, mesh, ash.Shard(0)), "norm": sliced(ramp(5), mesh, ash.Shard(0))}
    adapter = LoraTensors(
        *(sliced(each, mesh, ash.Shard(0)) for each in (a, b)), 0.5, "outputs first"
    )
    engine = {"w": torch.zeros(600, 128, device=DEVICE), "norm": torch.zeros(5, device=DEVICE)}

    def load(pairs):
        for name, whole in pairs:
            engine[name].copy_(whole.chunk(2, 1)[rank % 2] if name == "w" else whole + 1)

    publisher = SameJobPublisher()
    merging = mock.patch.object(contents, "merged_state", return_value=(state, {"w": [adapter]}))
    with merging, ash.Subscriber(publisher) as sub:
        for version in range(2):
            with publisher.serving(state, merge=True):
                assert (
                    sub.pull(engine, loader=load, verify=True, max_buffer_bytes=1 << 20) == version
                )
            wanted = (weight + 0.5 * b @ a).chunk(2, 1)[rank % 2]
            assert torch.equal(engine["w"].cpu(), wanted)
            assert torch.equal(engine["norm"].cpu(), ramp(5) + 1)
            state["w"].add_(1)
            weight = weight + 1
        with pytest.raises(ValueError, match="only while its trainer publishes"):
            sub.pull(engine, loader=load)


@on_ranks(3)
def test_a_job_pulls_a_merge_from_itself(rank):
    pull_a_merge_within_the_job(rank, 3)


@on_accelerators(2)
def test_a_job_pulls_a_merge_from_itself_on_accelerators(rank):
    pull_a_merge_within_the_job(rank, 2)
