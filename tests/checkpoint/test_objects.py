"""Loads into modules with hooks, objects with aliases, and optimizers that only seem to fit."""

import pytest
import torch
from torch import nn, optim

import anyshard as ash
from anyshard.rules import Transpose
from tests.support.jobs import DEVICE, in_both_modes, on_ranks
from tests.support.stateful import Holder, linear
from tests.support.tensors import ramp

AUTO = ("auto",)


def halved(key, tensor):
    return key, tensor.bfloat16()


def test_a_hook_that_casts_rounds_nothing_in_a_load(tmp_path):
    source, target = linear(0), linear(1, halved)
    ash.save(source, tmp_path / "whole")
    ash.load(tmp_path / "whole", into=target)
    assert torch.equal(target.weight, source.weight) and torch.equal(target.bias, source.bias)

    ash.save({"weight": torch.ones(3, 3)}, tmp_path / "part")
    assert ash.load(tmp_path / "part", into=target, strict=False).missing == ["bias"]
    assert target.weight.eq(1).all() and torch.equal(target.bias, source.bias)


def test_a_copy_that_the_checkpoint_lacks_is_not_handed_back(tmp_path):
    target = linear(1, lambda key, tensor: (key, tensor * 2))
    ash.save({"weight": torch.ones(3, 3)}, tmp_path / "c")
    ash.load(tmp_path / "c", into=target, strict=False)
    assert torch.equal(target.bias, linear(1).bias)


def test_a_copy_that_the_module_does_not_take_back_is_an_error(tmp_path):
    def renamed(key, tensor):
        return f"old_{key}", tensor.clone()

    ash.save(linear(0, renamed), tmp_path / "c")
    with pytest.raises(ash.AnyshardError, match="old_weight"):
        ash.load(tmp_path / "c", into=linear(1, renamed))


def test_a_view_that_a_hook_makes_is_filled_in_place(tmp_path):
    def turned(key, tensor):
        return key, tensor.detach().t()

    ash.save(source := linear(0, turned), tmp_path / "c")
    ash.load(tmp_path / "c", into=(target := linear(1, turned)))
    assert torch.equal(target.weight, source.weight)


@pytest.mark.parametrize("change", [halved, lambda key, tensor: (key, tensor.detach())])
def test_a_meta_model_is_not_left_empty_behind_its_hook(change, tmp_path):
    ash.save(linear(0), tmp_path / "c")
    with torch.device("meta"):
        target = linear(1, change)
    with pytest.raises(ash.AnyshardError, match="materialize"):
        ash.load(tmp_path / "c", into=target)
    ash.load(tmp_path / "c", into=ash.materialize(target))
    assert torch.equal(target.weight, linear(0).weight)


@on_ranks(2, transports=AUTO)
def test_a_sharded_model_and_its_statistics_behind_a_hook(rank, tmp_path):
    def build(seed):
        model = nn.Sequential(linear(seed), nn.BatchNorm1d(3))
        model[1].running_mean.fill_(rank + seed)
        ash.fully_shard(model, mesh=ash.init_device_mesh("cpu", (2,)))
        model.register_state_dict_post_hook(
            lambda _, state, *rest: state.update({k: v.double() for k, v in state.items()})
        )
        return model

    ash.save(build(4), tmp_path / "c")
    ash.load(tmp_path / "c", into=(target := build(1)))
    assert torch.equal(target[0].weight.full_tensor(), linear(4).weight)
    assert target[1].running_mean.eq(4 + rank).all()


def test_an_objects_tensors_that_start_as_aliases_get_their_own_values(tmp_path):
    source, target, zero = linear(0), linear(1), torch.zeros(())
    average = Holder(weight=torch.ones(3, 3), best=zero + 1, last=zero + 2)
    ash.save({"model": source, "average": average}, tmp_path / "c")
    fresh = Holder(weight=target.weight.detach(), best=zero, last=zero)
    ash.load(tmp_path / "c", into={"model": target, "average": fresh})
    assert torch.equal(target.weight, source.weight) and fresh.state["weight"].eq(1).all()
    assert (fresh.state["best"], fresh.state["last"]) == (1, 2)


def stepped(model, parameters):
    optimizer = optim.Adam(parameters)
    model(torch.arange(3.0)).square().sum().backward()
    optimizer.step()
    return optimizer


def test_optimizer_state_is_not_taken_for_a_transposed_square(tmp_path):
    model = linear(0)
    state = {"model": model, "optim": stepped(model, model.parameters())}
    ash.save(state, tmp_path / "c")
    with pytest.raises(ash.MismatchError, match=r"model\.weight"):
        ash.load(tmp_path / "c", into=state, rules=[Transpose("model.weight")])


def test_a_pytorch_optimizer_goes_by_the_names_that_it_has(tmp_path):
    model = nn.Sequential(linear(0), linear(1))
    old = stepped(model, model.named_parameters())
    torch.save({"optim": old.state_dict()}, tmp_path / "c.pt")
    named = list(model.named_parameters())
    for new in optim.Adam(named[2:] + named[:2]), optim.Adam(model.parameters()):
        ash.load(tmp_path / "c.pt", into={"optim": new})
        for parameter in model.parameters():
            assert torch.equal(new.state[parameter]["exp_avg"], old.state[parameter]["exp_avg"])


def test_positions_count_only_for_as_many_parameters(tmp_path):
    model = nn.Sequential(linear(0), linear(1))
    model[1].requires_grad_(False)
    ash.save({"optim": stepped(model, model.parameters())}, tmp_path / "c")
    with pytest.raises(ash.MismatchError, match="position"):
        ash.load(tmp_path / "c", into={"optim": optim.Adam(model[1].parameters())})


def test_no_value_makes_a_checkpoint_that_cannot_be_opened(tmp_path):
    class Frozen(dict):
        __hash__ = object.__hash__

    state = {"seen": {torch.Size([2, 3]): 1}, "all": {torch.Size([4])}}
    ash.save(state, tmp_path / "c")
    with pytest.raises(ash.AnyshardError, match="'odd'"):
        ash.save({"odd": {Frozen(a=1)}}, tmp_path / "c")
    assert dict(ash.load(tmp_path / "c")) == state


class Remembering(nn.Module):
    def __init__(self, memory):
        super().__init__()
        self.memory = memory

    def get_extra_state(self):
        return self.memory

    def set_extra_state(self, state):
        self.memory = state


@pytest.mark.parametrize("kind", [Remembering, lambda memory: Holder(memory=memory)])
def test_state_comes_back_with_the_shape_that_was_saved(kind, tmp_path):
    for saved, live in [(ramp(9), ramp(4)), ({"a": [ramp(9)]}, {"a": [ramp(2, 2)]})]:
        ash.save({"x": (source := kind(saved))}, tmp_path / "c")
        ash.load(tmp_path / "c", into={"x": (target := kind(live))})
        assert repr(target.state_dict()) == repr(source.state_dict())
    for live in (ramp(9, dtype=torch.uint8), None):
        ash.save(Remembering(ramp(9) / 2), tmp_path / "c")
        ash.load(tmp_path / "c", into=(target := Remembering(live)))
        assert torch.equal(target.memory, ramp(9) / 2)


class Stepper:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state)


class Steppers:
    def __init__(self, optimizer):
        self.optimizer, self.all = optimizer, [Stepper(optimizer)]

    def state_dict(self):
        return {"count": 1, "all": [{**each.state_dict()} for each in self.all]}

    def load_state_dict(self, state):
        self.all[0].load_state_dict(state["all"][0])


@pytest.mark.parametrize("wrapper", [Stepper, Steppers])
@in_both_modes(2, transports=AUTO)
def test_an_optimizer_within_an_object_resumes(rank, wrapper, tmp_path):
    def build(seed):
        model = ash.fully_shard(linear(seed))
        return {"model": model, "optim": wrapper(optim.Adam(model.parameters(), 0.1))}

    def step(state):
        state["model"](torch.arange(3.0, device=DEVICE)).square().sum().backward()
        state["optim"].optimizer.step()
        state["model"].zero_grad()
        return ash.full_state_dict(state["model"], None)

    step(first := build(0))
    ash.save(first, tmp_path / "c")
    ash.load(tmp_path / "c", into=(second := build(1)))
    torch.testing.assert_close(step(second), step(first), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("milestones", [[2], [7, 9]])
def test_keys_that_dcp_made_strings_get_their_types_back(milestones, tmp_path):
    import torch.distributed.checkpoint as dcp

    def build(milestones):
        optimizer = optim.SGD(linear(0).parameters(), 1.0)
        return optim.lr_scheduler.MultiStepLR(optimizer, milestones)

    table = Holder(table={0.5: 1, (1, 2): 2, None: 3, "4": 4}, empty={})
    dcp.save({"schedule": build([2]), "table": table}, checkpoint_id=tmp_path, no_dist=True)
    fresh = Holder(table=dict.fromkeys(table.state["table"]), empty={})
    ash.load(tmp_path, into={"schedule": (schedule := build(milestones)), "table": fresh})
    for _ in range(3):
        schedule.optimizer.step(), schedule.step()
    assert schedule.get_last_lr() == [0.1] and repr(schedule.milestones) == "Counter({2: 1})"
    assert fresh.state == table.state


def test_what_a_lenient_load_lacks_stays_on_meta_beside_a_buffer(tmp_path):
    class Scaled(nn.Linear):
        def reset_parameters(self):
            super().reset_parameters()
            self.register_buffer("scale", torch.full((3,), 2.0), persistent=False)

    ash.save({"weight": ramp(3, 3)}, tmp_path / "c")
    with torch.device("meta"):
        model = Scaled(3, 3)
    assert ash.load(tmp_path / "c", into=model, strict=False).missing == ["bias"]
    assert model.bias.is_meta and model.scale.eq(2).all() and model.weight.equal(ramp(3, 3))


def test_a_hint_lists_all_that_could_be_meant(tmp_path):
    ash.save({"LayerNorm.gamma": ramp(3), "LayerNorm.beta": ramp(3)}, tmp_path / "c")
    with pytest.raises(ash.MismatchError, match=r"weight' is missing \(is it .*gamma' or .*beta'"):
        ash.load(tmp_path / "c", into=nn.ModuleDict({"LayerNorm": nn.LayerNorm(3)}))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_keys_get_their_types_back_within_lists(tmp_path):
    import torch.distributed.checkpoint as dcp

    dcp.save(
        {"x": Holder(parts=[{"at": {1: 5}}, {"at": {2: 6}}])}, checkpoint_id=tmp_path, no_dist=True
    )
    ash.load(tmp_path, into={"x": (fresh := Holder(parts=[{"at": {0: 0}}, {"at": {0: 0}}]))})
    assert fresh.state == {"parts": [{"at": {1: 5}}, {"at": {2: 6}}]}
