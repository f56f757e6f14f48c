"""A parameter from before `fully_shard` is the shard itself, or else an error to use."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import anyshard as ash
from tests.support.jobs import DEVICE, in_both_modes, on_devices, on_ranks
from tests.support.training import (
    Net,
    assert_same,
    assert_same_gradients,
    batch,
    is_dtensor_mode,
    pair,
    reference_backward,
    sgd,
    shard,
    squared,
    train,
)

AUTO = ["auto"]


def unsharded_pair():
    return pair(sharder=lambda model: None)


@on_devices(2, transports=AUTO)
def test_lists_optimizers_and_hooks_from_before_sharding_work(rank):
    model, reference = unsharded_pair()
    lists = [list(each.parameters()) for each in (model, reference)]
    optimizers = [torch.optim.AdamW(each, lr=0.01, eps=1e-3) for each in lists]
    handles = [each[1].register_hook(lambda gradient: gradient * 2) for each in lists]
    shard(model)
    assert all(old is new for old, new in zip(lists[0], model.parameters(), strict=True))
    for each in lists:
        each[0].requires_grad_(False)
        each[2].data.mul_(0.5)
    for step in range(2):
        squared(model, rank, step).backward()
        reference_backward(reference, step, squared)
        assert_same_gradients(model, reference)
        norms = [float(nn.utils.clip_grad_norm_(each, 0.1)) for each in lists]
        assert norms[0] == pytest.approx(norms[1], rel=1e-4)
        for optimizer, handle in zip(optimizers, handles, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            handle.remove()
    assert_same(model, reference)


@on_devices(2, transports=AUTO)
def test_an_optimizer_with_whole_state_from_before_sharding_is_loud(rank):
    model, _ = unsharded_pair()
    optimizer = torch.optim.Adagrad(model.parameters())  # which makes its state at once
    squared(shard(model), rank, 0).backward()
    with pytest.raises(ash.AnyshardError, match="the parameter '"):
        optimizer.step()


@in_both_modes(2, transports=AUTO)
def test_a_parameter_that_had_to_be_replaced_is_an_error_to_use(rank):
    model, reference = unsharded_pair()
    old = model.first.weight
    view = old.t()  # with which PyTorch cannot swap its contents, in either mode
    optimizer = sgd(model.parameters())
    shard(model)
    assert old is not model.first.weight and old.shape == (5, 5) and old.grad is None
    squared(model, rank, 0).backward()
    for use in (
        optimizer.step,
        lambda: nn.utils.clip_grad_norm_([old], 1.0),
        lambda: setattr(old, "requires_grad", False),
        lambda: old.data.zero_(),
        lambda: batch(rank) @ old,
        lambda: torch.stack([old]),
        view.sum().backward,
    ):
        with pytest.raises(ValueError, match=r"what the parameter 'first.weight'.* was before"):
            use()
    assert "first.weight" in repr(old)
    assert not old.requires_grad_(False).requires_grad and not model.first.weight.requires_grad
    old.requires_grad_(True)
    train(model, reference, steps=1)


@in_both_modes(2, transports=AUTO)
def test_a_tie_between_units_keeps_the_parameters_class(rank):
    class Gain(nn.Parameter):
        pass

    torch.manual_seed(0)
    model = Net(depth=2).to(DEVICE)
    model.blocks[0].up.weight = model.blocks[1].up.weight = Gain(model.blocks[0].up.weight.data)
    reference, old = copy.deepcopy(model), model.blocks[0].up.weight
    classes = []
    model.blocks[1].up.register_forward_hook(lambda up, *_: classes.append(type(up.weight)))
    shard(model)
    assert (model.blocks[1].up.weight is old) != is_dtensor_mode()
    train(model, reference, steps=2)
    assert classes and all(issubclass(kind, Gain) for kind in classes)


@pytest.mark.parametrize("survivor", ["first", "blocks.1", "blocks.1.up"])
@in_both_modes(2, transports=AUTO)
def test_a_surviving_submodule_keeps_only_its_own_shards(rank, survivor):
    model, reference = pair()
    train(model, reference, steps=2)
    kept = model.get_submodule(survivor)
    shards = [weakref.ref(parameter) for parameter in model.parameters()]
    del model
    gc.collect()
    assert {id(ref()) for ref in shards if ref() is not None} == set(map(id, kept.parameters()))
    assert kept.state_dict().keys() == reference.get_submodule(survivor).state_dict().keys()
    if isinstance(kept, ash.FSDPModule):
        torch.testing.assert_close(kept(batch(rank)), reference.blocks[1](batch(rank)))


@on_ranks(2, transports=["auto"])
def test_hooks_and_copies_follow_a_replaced_parameter(rank):
    model = nn.Linear(2, 2, bias=False)
    model.decayed = [model.weight]
    handle = model.weight.register_hook(lambda gradient: gradient * 3)
    ash.fully_shard(model, as_dtensor=True)
    for expected in (3, 4):
        model(torch.ones(2)).sum().backward()
        assert model.weight.grad.full_tensor().unique().item() == expected
        handle.remove()
    twin = copy.deepcopy(model)
    assert twin.decayed[0] is twin.weight
