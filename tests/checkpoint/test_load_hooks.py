"""Load hooks, and PyTorch's upgrades of old files, against `load_state_dict`."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import anyshard as ash
from tests.support.jobs import in_both_modes, on_ranks
from tests.support.load_hooks import divide, join, old_file, rename, shrink, with_hook
from tests.support.stateful import linear
from tests.support.tensors import ramp, world_mesh

AUTO = ("auto",)


def divide_in_place(state, prefix):
    state[f"{prefix}weight"].div_(100)


@pytest.mark.parametrize("hook", [divide, divide_in_place, rename, join, shrink])
@in_both_modes(2, transports=AUTO)
def test_a_load_hook_runs_once_and_does_what_it_would_in_load_state_dict(rank, hook, tmp_path):
    (expected := with_hook(0, hook)).load_state_dict(old_file(hook))
    ash.save(old_file(hook), tmp_path / "c")
    for device, is_sharded in itertools.product(("cpu", "meta"), (False, True)):
        with torch.device(device):
            model = with_hook(0, hook)
        ash.load(tmp_path / "c", into=ash.fully_shard(model) if is_sharded else model)
        assert len(model.calls) == 1
        torch.testing.assert_close(ash.full_state_dict(model, None), dict(expected.state_dict()))


def test_the_hooks_say_what_is_missing_and_see_the_old_values(tmp_path):
    ash.save(old_file(rename), tmp_path / "c")
    with pytest.raises(ash.MismatchError, match=r"(?s)'1.weight' is missing.*'1.kernel' is unexp"):
        ash.load(tmp_path / "c", into=with_hook(0, lambda *_: None))
    with torch.device("meta"):
        model = with_hook(0, lambda *_: None)
    loaded = ash.load(tmp_path / "c", into=model, strict=False)
    assert (loaded.missing, loaded.unexpected) == (["1.weight"], ["1.kernel"])
    assert model[1].weight.is_meta and not model[1].bias.is_meta

    def swap_and_keep(module, state, *_):
        state["0.bias"], state["1.bias"] = state["1.bias"], state["0.bias"]
        state["0.weight"] = module[0].weight + 1

    def forgive(module, keys):
        keys.missing_keys.clear(), keys.unexpected_keys.clear()

    models = [with_hook(0, lambda *_: None) for _ in range(2)]
    for model in models:
        model.register_load_state_dict_pre_hook(swap_and_keep)
        model.register_load_state_dict_post_hook(forgive)
    ash.load(tmp_path / "c", into=models[0])
    models[1].load_state_dict(old_file(rename))
    torch.testing.assert_close(*(model.state_dict() for model in models))


def test_a_hook_after_the_load_sees_the_new_values(tmp_path):
    ash.save({"model": (source := linear(0))}, tmp_path / "c")
    target, seen = linear(1), []
    target.register_load_state_dict_post_hook(lambda module, _: seen.append(module.bias.tolist()))
    optimizer = optim.SGD(target.parameters(), 0.1)
    ash.load(tmp_path / "c", into={"model": target})
    assert seen == [source.bias.tolist()] and optimizer.param_groups[0]["params"][1] is target.bias


class Second(nn.Linear):
    """Its first version kept the bias in hundredths."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[f"{prefix}bias"] = state[f"{prefix}bias"] / 100
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize("kind, factor", [(nn.Linear, 0.01), (Second, 1)])
def test_a_module_is_told_the_version_that_was_saved(kind, factor, tmp_path):
    source = nn.Sequential(kind(3, 3))
    ash.save({"model": torch.compile(source)}, tmp_path / "module")
    ash.save({"model": source.state_dict()}, tmp_path / "dict")
    torch.save({"model": source.state_dict()}, tmp_path / "m.pt")
    for place in ("module", "dict", "m.pt"):
        ash.load(tmp_path / place, into={"model": (target := nn.Sequential(Second(3, 3)))})
        torch.testing.assert_close(target[0].bias, source[0].bias * factor)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@on_ranks(1, 2, transports=AUTO)
def test_pytorchs_own_upgrades_of_old_files(rank, tmp_path):
    def build(weight_norm):
        model = nn.Sequential(weight_norm(linear(0)), nn.BatchNorm1d(3))
        model.scale = nn.Parameter(torch.tensor(1.0))
        return model

    old = dict(build(nn.utils.weight_norm).state_dict())
    del old["1.num_batches_tracked"]
    old |= {"0.weight_g": ramp(3, 1), "scale": torch.tensor([4.0])}
    torch.save(old, file := tmp_path / f"{rank}.pt")
    (expected := build(nn.utils.parametrizations.weight_norm)).load_state_dict(old)
    dist.barrier()
    for device in ("cpu", "meta"):
        model = build(nn.utils.parametrizations.weight_norm).to(device)
        ash.fully_shard(model, mesh=world_mesh())
        with pytest.raises(ash.MismatchError, match=r"'scale' has shape \(1,\) in the source"):
            ash.load(file.with_name("0.pt"), into=model)
        to_scalar = [ash.rules.Unstack("scale", "scale.{i}"), ash.rules.Rename("scale.0", "scale")]
        ash.load(file.with_name("0.pt"), into=model, rules=to_scalar)
        torch.testing.assert_close(ash.full_state_dict(model, None), dict(expected.state_dict()))
    ash.save(source := linear(0), tmp_path / "c")
    ash.load(tmp_path / "c", into=(lazy := nn.LazyLinear(3)))
    assert torch.equal(lazy(ramp(3)), source(ramp(3)))


OVERRIDES = {
    "delegates": lambda self, state, strict=True: self[0].load_state_dict(
        {key.removeprefix("0."): value for key, value in state.items()}, strict
    ),
    "says nothing": lambda self, state, strict=True: (
        self[0].weight.data.copy_(state["0.weight"]) is None
    ),
    "fills in": lambda self, state, strict=True: nn.Module.load_state_dict(
        self, self.state_dict() | state
    ),
    "is always strict": lambda self, state: nn.Module.load_state_dict(self, state),
    "assigns": lambda self, state, strict=True: nn.Module.load_state_dict(
        self, state, strict, True
    ),
}


@pytest.mark.parametrize("way", OVERRIDES)
def test_a_class_with_its_own_load_state_dict_hides_nothing(way, tmp_path):
    ash.save({"0.weight": ramp(3, 3), "0.junk": ramp(1)}, tmp_path)
    kind = type("Own", (nn.Sequential,), {"load_state_dict": OVERRIDES[way]})
    weight = (model := kind(linear(0).to("meta")))[0].weight
    loaded = ash.load(tmp_path, into=model, strict=False)
    assert model[0].weight is weight and weight.equal(ramp(3, 3)) and model[0].bias.is_meta
    assert "0.bias" in loaded.missing and any("junk" in key for key in loaded.unexpected)
    with pytest.raises(ash.MismatchError, match="junk' is unexpected"):
        ash.load(tmp_path, into=kind(linear(0)))


def test_hooks_on_a_meta_model_set_buffers_and_zeros_and_rename_junk(tmp_path):
    class Caching(nn.Linear):
        def reset_parameters(self):
            self.register_buffer("cache", torch.zeros(3), persistent=False)

    def strip(_, state, *rest):
        state.update({key.removeprefix("old_"): state.pop(key) for key in list(state)})

    def cache(module, _):
        module.cache.copy_(module.weight.detach()[0])

    ash.save({"old_weight": ramp(3, 3), "old_bias": torch.zeros(3), "old_junk": ramp(1)}, tmp_path)
    with torch.device("meta"):
        model = Caching(3, 3)
    model.register_load_state_dict_pre_hook(strip)
    model.register_load_state_dict_post_hook(cache)
    loaded = ash.load(tmp_path, into=model, strict=False)
    assert (loaded.missing, loaded.unexpected) == ([], ["junk"])
    assert model.cache.equal(ramp(3)) and not model.bias.any()


@pytest.mark.parametrize("other", [0, 2])
def test_of_a_tied_weights_names_the_last_wins_with_a_hook_or_without(other, tmp_path):
    def build():
        (model := with_hook(0, divide))[2] = linear(2)
        model[other].weight = model[1].weight
        return model

    ash.save(build(), tmp_path)
    ash.load(tmp_path, into=(ours := build()))
    (theirs := build()).load_state_dict(build().state_dict())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


class Calibrated(nn.Linear):
    def load_state_dict(self, state):
        try:
            super().load_state_dict(state)
        except RuntimeError as error:
            raise NotImplementedError("calibration failed") from error


class PassesItselfBy(nn.Sequential):
    def _load_from_state_dict(self, *_):
        pass

    def load_state_dict(self, state):
        return super().load_state_dict(state)


def test_only_pytorchs_own_error_about_keys_is_taken_for_a_list_of_them(tmp_path):
    ash.save(nn.Sequential(nn.Linear(2, 2, bias=False)), tmp_path / "c")
    with pytest.raises(NotImplementedError, match="calibration failed"):
        ash.load(tmp_path / "c", Calibrated(2, 2), strict=False)
    loaded = ash.load(tmp_path / "c", PassesItselfBy(nn.Linear(2, 2)), strict=False)
    assert loaded.missing == ["0.bias"]
