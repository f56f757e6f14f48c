"""What all the calls that take a state dict have in common."""

import pickle
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch import nn

import anyshard as ash
from anyshard import Flat, Partial, Replicate, Shard
from anyshard.comm.call import Call
from anyshard.geometry.partition import partition
from anyshard.move.program import Program
from anyshard.planner.batches import batches
from anyshard.rules import Ignore, Rename, Transpose
from tests.support.jobs import on_ranks
from tests.support.tensors import ramp, scattered, sliced, world_mesh

AUTO = ["auto"]
ANY_PORT = "tcp://127.0.0.1:0"


def model(seed):
    torch.manual_seed(seed)
    made = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    made[2].weight = made[0].weight
    made[1].running_mean.normal_()
    return made


def compiled(module):
    return torch.compile(module, backend="eager")


def assert_same(got, expected):
    torch.testing.assert_close(dict(got), dict(expected), rtol=0, atol=0)


def by_transfer(source, target, **options):
    ash.transfer(source, into=target, **options)


def by_sync(source, target, **options):
    with ash.Publisher(ANY_PORT) as publisher, ash.Subscriber(publisher.address) as subscriber:
        publisher.publish(source)
        subscriber.pull(target, verify=True, **options)


def streamed(source, **options):
    with ash.Publisher(ANY_PORT) as publisher, ash.Subscriber(publisher.address) as subscriber:
        publisher.publish(source)
        return dict(subscriber.stream(**options))


def awkward(seed, lay_out):
    """Tensors in two layouts, `lay_out(tensor, first, second)`, beside a module."""
    tied = lay_out(ramp(4, 5) + seed, Shard(0), Shard(1))
    return {
        "uneven": lay_out(ramp(7, 2) + seed, Shard(1), Flat()),
        "empty": lay_out(ramp(0, 3), Shard(0), Shard(1)),
        "scalar": lay_out(torch.tensor(seed + 0.5), Replicate(), Flat()),
        "tied": [tied, {"again": tied}],
        "strided": scattered(ramp(3, 4, dtype=torch.int16) + seed),
        "model": model(seed),
    }


@pytest.mark.parametrize("way", ["transfer", "checkpoint", "export", "sync"])
@on_ranks(3)
def test_awkward_inputs_arrive_whole_by_every_way(rank, way, tmp_path):
    mesh, dense = world_mesh(), awkward(1, lambda full, *_: full)
    expected = {key: dense[key] for key in ("uneven", "empty", "scalar", "strided")}
    expected |= dict.fromkeys(["tied.0", "tied.1.again"], dense["tied"][0])
    expected |= dense["model"].state_dict(prefix="model.")
    source = awkward(1, lambda full, first, _: sliced(full, mesh, first))
    target = awkward(2, lambda full, _, second: sliced(full, mesh, second))
    inner = target["model"]
    norm = source["model"][1]
    source["model"] = nn.parallel.DistributedDataParallel(compiled(source["model"]))
    if way != "checkpoint":  # which gives each rank its own back
        norm.running_mean.add_(rank)  # the first rank's buffers count
    target["model"] = compiled(inner)
    if way == "checkpoint":
        ash.save(source, tmp_path / "c")
        ash.load(tmp_path / "c", into=target)
    elif way == "export":
        ash.export(source, tmp_path / "c")
        assert_same(safetensors.torch.load_file(tmp_path / "c/model.safetensors"), expected)
        ash.load(tmp_path / "c", into=target)
    else:
        {"transfer": by_transfer, "sync": by_sync}[way](source, target)
    got = {key: target[key].full_tensor() for key in ("uneven", "empty", "scalar")}
    got |= dict.fromkeys(["tied.0", "tied.1.again"], target["tied"][0].full_tensor())
    assert_same(got | {"strided": target["strided"]} | inner.state_dict(prefix="model."), expected)
    assert ash.fingerprint(source, group=mesh) == ash.fingerprint(expected)


@pytest.mark.parametrize("move", [by_transfer, by_sync])
@on_ranks(2, transports=AUTO)
def test_keys_match_with_the_prefixes_of_wrappers_or_without(rank, move):
    def prefixed(module):
        return compiled(module).state_dict()

    def plain(module):
        return module

    ddp = nn.parallel.DistributedDataParallel
    cases = [
        (compiled, plain, None),
        (plain, compiled, None),
        (ddp, compiled, None),
        (compiled, prefixed, None),
        (prefixed, compiled, None),
        (lambda m: ddp(compiled(m)), plain, None),
        (compiled, plain, [Rename("_orig_mod.*", "*")]),
        (plain, ddp, [Rename("*", "module.*")]),
        (ddp, lambda m: {"new": m}, [Rename("module.*", "new.*")]),
        (ddp, lambda m: {"new": m}, [Rename("*", "new.*")]),
    ]
    for old, new, rules in cases:
        move(old(model(0)), new(target := model(1)), rules=rules)
        assert_same(target.state_dict(), model(0).state_dict())


@pytest.mark.parametrize("move", [by_transfer, by_sync])
@on_ranks(1)
def test_rules_for_wrapped_modules_are_never_passed_over(rank, move):
    for prefix in ("", "_orig_mod."):
        rules = [Ignore(f"{prefix}0.bias"), Transpose(f"{prefix}*.weight")]
        source, target = (nn.Sequential(nn.Linear(3, 3)) for _ in range(2))
        bias = target[0].bias.clone()
        move(compiled(source), compiled(target), rules=rules)
        assert torch.equal(target[0].bias, bias)
        assert torch.equal(target[0].weight, source[0].weight.T)
    # Without the prefixes, everything would fit and the rule would do nothing.
    with pytest.raises(ash.MismatchError, match="second tensor"):
        rules = [Rename("_orig_mod.0.bias", "_orig_mod.2.bias")]
        move(compiled(model(0)), compiled(model(1)), rules=rules)
    with pytest.raises(ash.MismatchError, match="has no source"):
        move(model(0), compiled(model(1)), rules=[Ignore("_orig_mod.0.bias")])
    with pytest.raises(ash.MismatchError, match=r"fit the target:\n  .extra., a target"):
        move(compiled(model(0)), {**model(1).state_dict(), "extra": ramp(2)})


@on_ranks(1)
def test_results_have_the_keys_of_the_modules_own_state_dict(rank):
    wrapped = compiled(model(0))
    assert_same(streamed(wrapped), wrapped.state_dict())
    assert_same(streamed(wrapped, rules=[Rename("_orig_mod.*", "*")]), model(0).state_dict())
    assert "first.bias" in streamed(wrapped, rules=[Rename("0.*", "first.*")])
    compiled(other := model(1)).load_state_dict(ash.full_state_dict(wrapped))
    assert_same(other.state_dict(), model(0).state_dict())
    digests = ash.fingerprint(wrapped)
    assert list(digests) == list(wrapped.state_dict())
    assert digests["_orig_mod.0.bias"] == digests["0.bias"] == ash.fingerprint(model(0)[0].bias)
    for same in (wrapped.state_dict(), model(0), nn.DataParallel(model(0))):
        assert digests == ash.fingerprint(same) == pickle.loads(pickle.dumps(digests))
        assert not digests != ash.fingerprint(same)  # noqa: SIM202
    assert digests != ash.fingerprint(model(1)) and digests != ash.fingerprint(compiled(model(1)))


@on_ranks(2, transports=AUTO)
def test_fingerprints_of_other_ranks_wrapped_modules_go_by_both_spellings(rank):
    digests = ash.fingerprint({f"stage{rank}": compiled(model(rank))}, group=world_mesh())
    plain = ash.fingerprint({"stage0": model(0), "stage1": model(1)})
    assert digests == plain
    assert all(key in digests and digests.get(key) == plain[key] for key in plain)
    assert "stage1._orig_mod.0.bias" in digests and digests.get("stage1._orig_mod.0.bias")
    assert "other" not in digests and digests.get("other", 7) == 7


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("left", ["meta", 0, 20])
@on_ranks(1)
def test_a_view_with_an_address_but_no_memory_is_refused(rank, left, step, tmp_path):
    view = torch.ones(8, device="meta" if left == "meta" else "cpu")[4::step]
    sound = torch.ones(view.shape)
    ash.save(sound, tmp_path / "sound")
    calls = [
        lambda: ash.transfer(view, into=sound),
        lambda: ash.transfer(sound, into=view),
        lambda: by_sync({"a": view}, {"a": sound}),
        lambda: by_sync({"a": sound}, {"a": view}),
        lambda: ash.save(view, tmp_path / "c"),
        lambda: ash.export({"a": view}, tmp_path / "c"),
        lambda: ash.full_state_dict(view),
        lambda: ash.fingerprint(view),
    ]
    if left != "meta":
        view.untyped_storage().resize_(left)
        calls.append(lambda: ash.load(tmp_path / "sound", into=view))
    for call in calls:
        with pytest.raises(ValueError, match="meta device" if left == "meta" else "been freed"):
            call()


@on_ranks(1)
def test_keys_that_differ_only_by_a_wrapper_stay_apart(rank):
    def state(seed):
        return {"m": compiled(nn.Sequential(model(seed)[0])), "m.0.bias": ramp(3) + seed}

    ash.transfer(state(0), into=(target := state(1)))
    assert ash.fingerprint(target) == ash.fingerprint(state(0))
    assert torch.equal(target["m.0.bias"], ramp(3))


@on_ranks(2, transports=AUTO)
def test_a_repeated_transfer_takes_one_vote_and_still_sees_freed_memory(rank):
    source = {key: sliced(ramp(4, 4), world_mesh(), Shard(0)) for key in ("used", "unused")}
    target = {"used": sliced(ramp(4, 4), world_mesh(), Shard(1))}
    ash.transfer(source, into=target)
    with (
        mock.patch.object(Program, "run"),
        mock.patch.object(Call, "_vote", autospec=True, side_effect=Call._vote) as gather,
    ):
        ash.transfer(source, into=target)
    assert gather.call_count == 1
    if rank:
        source["unused"].to_local().untyped_storage().resize_(0)
    ash.transfer(source, into=target)
    if rank:
        source["used"].to_local().untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="the source 'used' has been freed"):
        ash.transfer(source, into=target)


@on_ranks(2, transports=AUTO)
def test_a_plan_is_not_reused_when_another_rank_passes_something_else(rank):
    for sender in (0, 1, 0, 1):
        # Rank 0 passes the same shapes every time.
        source = {"a": ramp(2), **({"b": ramp(2) * 2} if rank and sender else {})}
        target = {"a": torch.zeros(2), **({"b": torch.zeros(2)} if rank and sender else {})}
        ash.transfer(source, into=target)
        assert_same(target, source)


def test_only_the_first_term_of_a_sum_holds_the_values():
    def holders(*placements):
        found = partition(ash.Sharding(ash.Mesh([[0, 1], [2, 3]]), placements), (4,))
        return [rank for rank in range(4) if found.holds_values(rank)]

    assert holders(Partial(), Shard(0)) == holders(Partial(), Partial("avg")) == [0, 1]
    assert holders(Partial(), Partial()) == [0]
    assert holders(Partial("max"), Replicate()) == [0, 1, 2, 3]


def test_batches():
    assert list(batches([2, 3, 9, 1, 4, 1], int, 5)) == [[2, 3], [9], [1, 4], [1]]
    assert list(batches([2, 3, 2, 1, 2], int, 4, lambda n: n % 2)) == [[2, 3, 2, 1], [2]]
    assert not list(batches([], int, 5))
