"""A step is something that ranks agree on: the unsharded model's weights, or an error."""

import copy
import dataclasses
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import anyshard as ash
from anyshard.fsdp.pending_gradients import PendingGrads
from tests.support.jobs import DEVICE, in_both_modes, on_accelerators, on_ranks
from tests.support.training import (
    Net,
    assert_same,
    assert_same_gradients,
    batch,
    pair,
    reference_backward,
    sgd,
    shard,
    squared,
    train,
    whole,
)

AUTO = ["auto"]


def accumulate(model, rank, step, count, holds_back=True):
    for micro in range(count):
        model.set_requires_gradient_sync(micro == count - 1 or not holds_back)
        squared(model, rank, 10 * step + micro).backward()


def accumulate_unsharded(reference, step, counts):
    for rank, count in enumerate(counts):
        for micro in range(count):
            (squared(reference, rank, 10 * step + micro) / len(counts)).backward()


@in_both_modes(3)
def test_ranks_may_run_different_numbers_of_micro_batches(rank):
    model, reference = pair()
    optimizers = [sgd(each.parameters()) for each in (model, reference)]
    for step, counts in enumerate(
        [(2, 3, 1), (3, 2, 2), (2, 2, 2), (2, 2, 2), (1, 1, 4), (2, 2, 2)]
    ):
        accumulate(model, rank, step, counts[rank])
        accumulate_unsharded(reference, step, counts)
        for each, optimizer in zip((model, reference), optimizers, strict=True):
            nn.utils.clip_grad_norm_(each.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad(set_to_none=step % 2 == 0)
    assert_same(model, reference)


def tied_between_blocks():
    model = Net()
    model.blocks[2].up.weight = model.blocks[0].up.weight
    return model


@in_both_modes(2, transports=AUTO)
@pytest.mark.parametrize("set_to_none", [False, True])
def test_two_units_hold_back_gradients_of_one_parameter(rank, set_to_none):
    model, reference = pair(tied_between_blocks)
    optimizers = [sgd(each.parameters()) for each in (model, reference)]
    for step, counts in enumerate([(3, 3), (2, 2), (1, 3)]):
        model.set_requires_gradient_sync(False)
        squared(model, rank, 99).backward()
        model.zero_grad(set_to_none)
        accumulate(model, rank, step, counts[rank])
        accumulate_unsharded(reference, step, counts)
        assert_same_gradients(model, reference)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none)


def assert_stopped_until_a_barrier(model, rank, text):
    for _ in range(2):
        with pytest.raises(ash.MismatchError, match=text):
            squared(model, rank, 0)
    ash.barrier()
    train(*pair())


@in_both_modes(2, transports=AUTO)
def test_synced_micro_batches_of_different_steps_never_pair(rank):
    model, _ = pair()
    optimizer = sgd(model.parameters())
    accumulate(model, rank, 0, 2, holds_back=False)
    if rank == 0:
        optimizer.step()
    assert_stopped_until_a_barrier(model, rank, r"(?s)rank 0: after \d+ optimizer steps.*micro-")


@in_both_modes(2, transports=AUTO, accelerator=False)
def test_a_step_that_one_rank_skipped_is_not_saved(rank, tmp_path):
    model, _ = pair()
    squared(model, rank, 0).backward()
    if rank == 0:
        sgd(model.parameters()).step()
    with pytest.raises(ash.MismatchError, match="optimizer steps"):
        ash.save(model, tmp_path)
    ash.barrier()


@in_both_modes(2, transports=AUTO)
def test_ranks_that_disagree_about_the_flag_all_raise(rank):
    model, reference = pair()
    optimizer = sgd(model.parameters())
    with pytest.raises(ValueError, match=r"held back.*set_requires_gradient_sync\(True\)"):
        model.set_requires_gradient_sync(rank == 0)
        squared(model, rank, 0).backward()
        optimizer.step()
    ash.barrier()
    assert_same(model, reference)


@in_both_modes(2)
def test_a_forward_that_fails_on_one_rank_stops_all_until_a_barrier(rank):
    def run_out_of_memory(block, x):
        raise torch.OutOfMemoryError

    model, reference = pair()
    train(model, reference, steps=2)
    if rank == 1:
        with pytest.raises(torch.OutOfMemoryError):
            model(batch(rank), call=run_out_of_memory)
    assert_stopped_until_a_barrier(model, rank, r"failed on only some ranks.*barrier")


def replace(gradient_of):
    def clear(model):
        for parameter in model.parameters():
            parameter.grad = gradient_of(parameter)

    return clear


CLEARING = {
    "optimizer": lambda model: sgd(model.parameters()).zero_grad(),
    "optimizer, to zeros": lambda model: sgd(model.parameters()).zero_grad(False),
    "foreach": lambda m: torch.optim.SGD(m.parameters(), foreach=True).zero_grad(False),
    "model, to zeros": lambda model: model.zero_grad(False),
    "a child": lambda model: model.blocks[1].up.zero_grad(),
    "None": replace(lambda _: None),
    "ones": replace(torch.ones_like),
    "data": lambda model: [p.grad.data.zero_() for p in model.parameters()],
    "fill": lambda model: [p.grad.detach().fill_(0) for p in model.parameters()],
}


@in_both_modes(2, transports=AUTO)
def test_held_back_gradients_are_cleared_as_any_others(rank):
    for number, clear in enumerate(CLEARING.values()):
        model, reference = pair()
        for _ in range(number % 2):  # so that some of `.grad` has been reduced
            accumulate(model, rank, 0, 1)
            accumulate_unsharded(reference, 0, (1, 1))
        model.set_requires_gradient_sync(False)
        squared(model, rank, 10).backward()
        accumulate_unsharded(reference, 1, (1, 1))
        clear(model)
        clear(reference)
        accumulate(model, rank, 2, 2)
        accumulate_unsharded(reference, 2, (2, 2))
        assert_same_gradients(model, reference)


@in_both_modes(2, transports=AUTO)
def test_clearing_between_a_forward_and_its_backward_and_adding_a_penalty(rank):
    model, reference = pair(reshard_after_forward=True)
    optimizer = sgd(model.parameters())
    model.set_requires_gradient_sync(False)
    squared(model, rank, 7).backward()
    loss = squared(model, rank, 0)
    optimizer.zero_grad()
    loss.backward()
    for each in (model, reference):
        each.blocks[0].up.weight.square().sum().backward()
    model.set_requires_gradient_sync(True)
    squared(model, rank, 1).backward()
    accumulate_unsharded(reference, 0, (2, 2))
    assert_same_gradients(model, reference)


@in_both_modes(1, 2, transports=AUTO)
def test_held_back_gradients_cannot_be_used_until_a_closure_reduces_them(rank):
    model, reference = pair()
    optimizer, size = torch.optim.AdamW(model.parameters()), dist.get_world_size()
    model.set_requires_gradient_sync(False)
    squared(model, rank, 0).backward()
    for use in (optimizer.step, lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0)):
        with pytest.raises(ValueError, match=r"'\w+.weight' of .* is held back"):
            use()
    assert_same(model, reference)
    model.set_requires_gradient_sync(True)
    sgd(model.parameters()).step(torch.enable_grad()(lambda: squared(model, rank, 1).backward()))
    accumulate_unsharded(reference, 0, [2] * size)
    sgd(reference.parameters()).step()
    assert_same(model, reference)


@in_both_modes(2, transports=AUTO)
def test_micro_batches_that_a_failed_backward_has_lost_are_missed(rank):
    model, reference = pair()
    model.set_requires_gradient_sync(False)
    squared(model, rank, 0).backward()
    (x := batch(rank).requires_grad_()).register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(x).sum().backward()
    accumulate(model, rank, 1, 1)
    with pytest.raises(ValueError, match=r"was lost.*zero_grad"):
        sgd(model.parameters()).step()
    train(model, reference)


@in_both_modes(2, transports=AUTO)
def test_zero_grad_counts_while_a_failed_backward_is_being_cleared_up(rank):
    """On an accelerator, autograd's thread clears up while the program goes on."""
    model, reference = pair()
    model.set_requires_gradient_sync(False)
    squared(model, rank, 0).backward()
    take = PendingGrads.take

    def take_and_zero(pending):
        for parameter in pending._plan.parameters:
            parameter.grad.zero_()
        return take(pending)

    (x := batch(rank).requires_grad_()).register_hook(lambda _: 1 / 0)
    with mock.patch.object(PendingGrads, "take", take_and_zero):
        with pytest.raises(ZeroDivisionError):
            model(x).sum().backward()
        model.set_requires_gradient_sync(True)
        loss = squared(model, rank, 0)  # which waits for the clearing up
    loss.backward()
    reference_backward(reference, 0, squared)
    assert_same_gradients(model, reference)


@in_both_modes(2, transports=AUTO)
def test_replicas_that_differ_do_not_train(rank):
    torch.manual_seed(rank)
    model = shard(Net().to(DEVICE), mesh=ash.init_device_mesh(DEVICE, (2, 1)))
    for _ in range(2):
        with pytest.raises(ash.MismatchError, match=r"(?s)one seed.*'up.weight'.*rank 0 and"):
            squared(model, rank, 0)

    def with_a_scalar():
        (model := Net()).scale = nn.Parameter(torch.tensor(float(rank)))
        return model

    with pytest.raises(ash.MismatchError, match="'scale' of Net differs"):
        squared(pair(with_a_scalar)[0], rank, 0)


@dataclasses.dataclass
class Extras:
    scale: torch.Tensor
    last: object = None


class Noting(nn.Linear):
    def forward(self, x, notes, extras, cache):
        y = super().forward(x.to(self.weight.dtype))
        notes[f"loss {len(notes['all'])}"] = extras.last = y.square().mean()
        notes["all"].append(y.mean())
        notes["total"] += y.sum()
        notes.pop("spare", None)
        cache += 1
        return y, notes


@in_both_modes(1, 2, transports=AUTO)
def test_what_a_block_writes_to_its_arguments_survives_their_cast(rank):
    policy, found = ash.MixedPrecisionPolicy(torch.bfloat16), []
    for model in pair(
        lambda: nn.ModuleList(Noting(5, 5) for _ in range(3)),
        lambda blocks: [ash.fully_shard(block, mp_policy=policy) for block in blocks],
    ):
        x, one = batch(0), torch.ones((), device=DEVICE)
        notes = {"all": [one], "total": one * 0, "spare": one, "kept": one}
        extras, cache = Extras(one), one * 0
        for block in model:
            x, returned = block(x, notes, extras=extras, cache=cache)
            assert returned is notes
        assert notes["kept"] is notes["all"][0] is extras.scale is one and cache == 3
        assert extras.last is list(notes.values())[-1] and len(notes["all"]) == 4
        (notes["total"] + sum(notes["all"]) + notes["loss 2"]).backward()
        found.append((list(notes), whole(model[0].weight.grad)))
    assert found[0][0] == found[1][0]
    torch.testing.assert_close(found[0][1], found[1][1], rtol=0.05, atol=0.05)


@on_ranks(1)
def test_parameters_on_one_memory_in_two_units_are_refused(rank):
    model = Net()
    other = copy.deepcopy(model)
    other.load_state_dict(model.state_dict(), assign=True)
    model.blocks[2].up.bias.data = model.blocks[0].up.weight.data.view(-1)[3:10]
    with pytest.raises(ValueError, match=r"'blocks.0.up.weight' and 'blocks.2.up.bias' share"):
        shard(model)
    shard(other)  # another model may have had the same memory


@in_both_modes(2, transports=AUTO)
def test_converting_a_child_of_an_unsharded_unit_is_refused(rank):
    model, reference = pair()
    model.blocks[0].unshard()
    with pytest.raises(ValueError, match=r"'up.weight'.*Call reshard"):
        model.blocks[0].up.double()
    model.blocks[0].reshard()
    train(model, reference)


@pytest.mark.parametrize("as_dtensor", [False, True])
@on_accelerators(2)
def test_offloaded_shards_go_back_to_the_host(rank, as_dtensor):
    _, reference = pair()
    source, _ = pair(as_dtensor=as_dtensor)
    with torch.device("meta"):
        model = shard(Net(), offload_policy=ash.CPUOffloadPolicy(), as_dtensor=as_dtensor)
    for change in (
        lambda: model.to_empty(device=DEVICE),
        lambda: model.load_state_dict(source.state_dict(), assign=True),
        lambda: model.to(DEVICE),
    ):
        change()
        assert {parameter.device.type for parameter in model.parameters()} == {"cpu"}
    torch.testing.assert_close(squared(model, rank, 0), squared(reference, rank, 0))
    model.reshard()


@on_ranks(2, transports=AUTO)
def test_adafactor_is_not_sent_to_dtensors(rank):
    model, _ = pair()
    squared(model, rank, 0).backward()
    with pytest.raises(ash.AnyshardError, match="neither kind of shard") as caught:
        torch.optim.Adafactor(model.parameters()).step()
    assert "as_dtensor" not in str(caught.value)
    ash.barrier()


@pytest.mark.parametrize("counts", [(2, 2), (2, 3)], ids=["level", "behind"])
@in_both_modes(2, transports=AUTO)
def test_a_rank_that_gives_up_a_step_alone_stops_all(rank, counts):
    model, reference = pair()
    optimizer = sgd(model.parameters())
    with pytest.raises(ash.MismatchError, match="cleared on only some ranks"):
        if rank == 1:
            model.set_requires_gradient_sync(False)
            for micro in range(counts[1] - 1):
                squared(model, rank, micro).backward()
            optimizer.zero_grad()
        accumulate(model, rank, 0, counts[rank])
    ash.barrier()
    optimizer.zero_grad()
    model.set_requires_gradient_sync(True)
    train(model, reference)


@in_both_modes(2, transports=AUTO)
def test_a_held_back_gradient_may_be_given_data_but_not_be_put_back(rank):
    model, reference = pair()
    model.set_requires_gradient_sync(False)
    squared(model, rank, 7).backward()
    for parameter in model.parameters():
        parameter.grad.data = torch.zeros_like(parameter.data)
    accumulate(model, rank, 0, 1)
    accumulate_unsharded(reference, 0, (1, 1))
    assert_same_gradients(model, reference)

    model.set_requires_gradient_sync(False)
    squared(model, rank, 7).backward()
    shard, kept = model.last.bias, model.last.bias.grad
    model.zero_grad()
    shard.grad = kept
    with pytest.raises(ValueError, match="can't be put back"):
        accumulate(model, rank, 0, 1)


@in_both_modes(2, transports=AUTO)
def test_a_write_to_a_cast_argument_reaches_it_with_its_graph(rank):
    class Logging(nn.Linear):
        def forward(self, x, total, cache):
            total += (y := super().forward(x)).square().mean()
            cache[0] = 1
            return y

    policy = ash.MixedPrecisionPolicy(torch.bfloat16)
    model, reference = pair(lambda: Logging(5, 5), mp_policy=policy)
    found = []
    for each in (model, reference):
        total, cache = torch.zeros((), device=DEVICE), torch.tensor([0, 1001.5], device=DEVICE)
        each(batch(0), total, cache)
        total.backward()
        assert cache.tolist() == [1, 1001.5]
        found.append(total.detach())
    torch.testing.assert_close(*found, rtol=0.03, atol=0)
    assert_same_gradients(model, reference, rtol=0.05, atol=0.02)
