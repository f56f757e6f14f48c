"""Checkpoints of modules, optimizers and schedulers."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.optim import lr_scheduler

import anyshard as ash
from anyshard.rules import Rename
from tests.support import simgpu
from tests.support.checkpointed_training import Net, everything, shard, train, whole
from tests.support.jobs import accelerator_job, on_ranks, run_on_shared_job
from tests.support.tensors import ramp

AUTO = ("auto",)


def train_and_save(rank, kind, path, device="cpu"):
    model = shard(Net().to(device), kind, device)
    optimizer = optim.AdamW(model.parameters(), lr=0.1, betas=(0.8, 0.9))
    scheduler = lr_scheduler.MultiStepLR(optimizer, [1, 3], gamma=0.5)
    train(model, optimizer, 2, scheduler)
    state = {"model": model, "optim": optimizer, "schedule": scheduler, "step": 2}
    saving, saved = ash.async_save(state, path), everything(model, optimizer)
    train(model, optimizer, 2, scheduler)
    saving.result()
    return saved, [whole(p).tolist() for p in model.parameters()]


def resume(rank, kind, path, on_meta, device="cpu"):
    with torch.device("meta" if on_meta else device):
        model = Net(seed=1)
    before = list(shard(model, kind, device).parameters())
    optimizer = optim.AdamW(model.parameters())
    scheduler = lr_scheduler.MultiStepLR(optimizer, [9])
    loaded = ash.load(path, into={"optim": optimizer, "schedule": scheduler, "model": model})
    assert loaded["step"] == 2 and loaded["model"] is model
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
    assert model.head.weight is model.embed.weight and model.count.device.type == device
    found = everything(model, optimizer)
    train(model, optimizer, 2, scheduler)
    assert scheduler.get_last_lr() == [0.025]
    return found, [whole(p).tolist() for p in model.parameters()]


def assert_resumed(results, saved, later):
    for found, weights in results:
        assert found == saved
        for got, expected in zip(weights, later, strict=True):
            torch.testing.assert_close(torch.tensor(got), torch.tensor(expected))


@pytest.mark.parametrize("writer", ["ours", "pytorch"])
def test_saved_on_two_ranks_resumes_on_three_bit_for_bit(writer, tmp_path):
    saved, later = run_on_shared_job(2, "auto", train_and_save, writer, tmp_path / "c")[0]
    for reader in ("ours", "pytorch"):
        for on_meta in (False, True):
            results = run_on_shared_job(3, "auto", resume, reader, tmp_path / "c", on_meta)
            assert_resumed(results, saved, later)


def on_device(rank, path):
    mesh = ash.init_device_mesh(None, (dist.get_world_size(),))
    device, full = mesh.device_type, ramp(3001, 4000)
    saved, later = train_and_save(rank, "ours", path / "c", device)
    assert_resumed([resume(rank, "ours", path / "c", True, device)], saved, later)
    # FSDP2 makes gradients on a stream of its own, and calls no `record_stream` for the optimizer.
    with simgpu.taking_reports("^freed: .* aten::addcmul on the default stream"):
        assert_resumed([resume(rank, "pytorch", path / "c", True, device)], saved, later)
    rows = ash.distribute_tensor(full, mesh, [ash.Shard(0)])
    state = {"x": rows, "plain": full[:9].to(device).T}
    ash.save(state, path / "x")
    ash.export(state, path / "hf", dtype=torch.float64)
    for source in ("x", "hf"):
        for placement in (ash.Shard(0), ash.Shard(1)):
            target = ash.distribute_tensor(torch.zeros_like(full), mesh, [placement])
            plain = torch.zeros(4000, 9, device=device)
            ash.load(path / source, into={"x": target, "plain": plain})
            assert torch.equal(whole(target), full) and torch.equal(plain.cpu(), full[:9].T)


@pytest.mark.accelerator
@pytest.mark.parametrize("size", [1, 2])
def test_on_an_accelerator(size, tmp_path):
    with accelerator_job(size) as job:
        job.run(on_device, tmp_path)


OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, 0.1, momentum=0.9),
    "stateless": lambda p: optim.SGD(p, 0.1),
    "amsgrad": lambda p: optim.Adam(p, torch.tensor(0.1), amsgrad=True),
    "fused": lambda p: optim.AdamW(p, fused=True),
    "adagrad": optim.Adagrad,
    "adafactor": optim.Adafactor,
    "nadam": optim.NAdam,
    "asgd": optim.ASGD,
}


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_optimizers_come_back_whole_whatever_they_have_done(kind, steps, tmp_path):
    model, twin = Net(), Net()
    optimizer, untouched = OPTIMIZERS[kind](model.parameters()), OPTIMIZERS[kind](twin.parameters())
    train(model, optimizer, steps)
    ash.save({"model": model, "optim": optimizer}, tmp_path / "c")
    saved = copy.deepcopy(everything(model, optimizer))
    train(model, optimizer)
    train(twin, untouched, steps + 1)
    assert everything(model, optimizer) == everything(twin, untouched)  # as if never saved
    for done in (0, 3):
        other = Net(seed=1)
        target = OPTIMIZERS[kind](list(other.parameters())[::-1])
        train(other, target, done)
        other.body.requires_grad_(False)
        ash.load(tmp_path / "c", into={"model": other, "optim": target})
        assert everything(other, target) == saved
        other.body.requires_grad_(True)
        train(other, target)
        assert everything(other, target) == everything(model, optimizer)


def test_lbfgs_and_state_that_is_not_a_moment(tmp_path):
    def build():
        model = nn.Linear(3, 1).bfloat16()
        return {"model": model, "optim": optim.LBFGS(model.parameters(), max_iter=3)}

    def loss():
        old["optim"].zero_grad()
        (value := old["model"](ramp(4, 3).bfloat16()).square().mean()).backward()
        return value

    old, new = build(), build()
    old["optim"].step(loss)
    extra = {"master": ramp(1) / 3, "hits": torch.tensor([2**40 + 1]), "mode": "fast"}
    old["optim"].state[old["model"].bias] = extra
    ash.save(old, tmp_path / "c")
    ash.load(tmp_path / "c", into=new)
    for a, b in zip(old["model"].parameters(), new["model"].parameters(), strict=True):
        assert repr(sorted(old["optim"].state[a].items())) == repr(
            sorted(new["optim"].state[b].items())
        )


def test_an_optimizer_that_does_not_fit_is_refused(tmp_path):
    model = Net()
    groups = [{"params": [model.body.weight], "lr": 0.5}, {"params": [model.body.bias]}]
    train(model, optimizer := optim.Adam(groups))
    ash.save({"model": model, "optim": optimizer}, tmp_path / "c")
    other = Net(seed=1)
    weight, bias = other.body.parameters()
    for target, words in [
        (optim.Adam([weight, bias]), "groups with different hyperparameters"),
        (optim.Adam([weight]), r"'optim\.state\.model\.body\.bias' is unexpected"),
        (optim.Adam([weight, other.embed.weight]), r"state\.model\.embed\.weight' is missing"),
        (optim.SGD([{"params": [weight]}, {"params": [bias]}]), "saved from a Adam"),
    ]:
        with pytest.raises(ash.MismatchError, match=words):
            ash.load(tmp_path / "c", into={"model": other, "optim": target})
        assert not target.state and other.count == 1
    swapped = optim.Adam([{"params": [bias]}, {"params": [weight]}])
    with pytest.raises(ash.MismatchError, match="load their module in the same call"):
        ash.load(tmp_path / "c", into={"optim": swapped})
    with pytest.raises(ash.MismatchError, match=r"'adam\.param_groups' is missing"):
        ash.load(tmp_path / "c", into={"adam": swapped})
    ash.load(tmp_path / "c", into={"model": other.state_dict(), "optim": swapped})
    assert [group["lr"] for group in swapped.param_groups] == [1e-3, 0.5]
    named = optim.Adam([{"params": [("body.weight", weight)]}, {"params": [("body.bias", bias)]}])
    ash.load(tmp_path / "c", into={"optim": named})
    assert torch.equal(named.state[bias]["exp_avg"], optimizer.state[model.body.bias]["exp_avg"])
    wide = optim.Adam([("body.weight", nn.Parameter(torch.zeros(6, 5)))])
    with pytest.raises(ash.MismatchError, match=r"shape \(5, 5\) in the source"):
        ash.load(tmp_path / "c", into={"optim": wide}, strict=False)


def test_optimizer_state_follows_renames_casts_and_positions(tmp_path):
    old, new = nn.ModuleDict({"a": nn.Linear(2, 2)}), nn.ModuleDict({"b": nn.Linear(2, 2)}).double()
    old.a(ramp(2)).sum().backward()
    (optimizer := optim.Adam(old.parameters())).step()
    expected = optimizer.state[old.a.weight]["exp_avg"].double()
    ash.save({"model": old, "optim": optimizer}, tmp_path / "named")
    ash.save(optimizer, tmp_path / "bare")
    into = {"model": new, "optim": (first := optim.Adam(new.parameters()))}
    ash.load(tmp_path / "named", into=into, rules=[Rename("model.a.*", "model.b.*")])
    ash.load(tmp_path / "bare", into=(second := optim.Adam(new.parameters())))
    for target in (first, second):
        torch.testing.assert_close(target.state[new.b.weight]["exp_avg"], expected, rtol=0, atol=0)


@on_ranks(2, transports=AUTO)
def test_pipeline_stages_resume_in_one_process(rank, tmp_path):
    def build(names):
        model = nn.ModuleDict({name: nn.Linear(2, 2) for name in names})
        return {"model": model, "optim": optim.Adam(model.parameters())}

    stage = build([name := "ab"[rank]])
    stage["model"][name](ramp(2) + rank).sum().backward()
    stage["optim"].step()
    ash.save(stage, tmp_path / "c")
    for again, group in ((build("ab"), ash.LOCAL), (build(name), None)):
        ash.load(tmp_path / "c", into=again, group=group)
        moments = again["optim"].state[again["model"][name].weight]["exp_avg"]
        assert torch.equal(moments, stage["optim"].state[stage["model"][name].weight]["exp_avg"])


def test_schedulers_and_scalers(tmp_path):
    def build():
        optimizer = optim.SGD([nn.Parameter(ramp(1))], 0.1)
        parts = [lr_scheduler.LambdaLR(optimizer, lambda n: n), lr_scheduler.StepLR(optimizer, 2)]
        return {
            "chain": lr_scheduler.SequentialLR(optimizer, parts, [2]),
            "plateau": lr_scheduler.ReduceLROnPlateau(optimizer),
            "scaler": torch.amp.GradScaler("cpu"),
            "off": torch.amp.GradScaler("cpu", enabled=False),
        }

    old, new = build(), build()
    old["chain"].optimizer.step()
    for _ in range(3):
        old["chain"].step()
    old["scaler"].set_growth_interval(5)
    new["plateau"].step(1.0)
    ash.save(old, tmp_path / "c")
    ash.load(tmp_path / "c", into=new)
    assert all(new[key].state_dict() == old[key].state_dict() for key in old)
    other = lr_scheduler.CosineAnnealingLR(new["chain"].optimizer, 5)
    with pytest.raises(ash.MismatchError, match=r"'plateau\.T_max' is missing"):
        ash.load(tmp_path / "c", into={"plateau": other})


class Unusual(nn.Module):
    """It has extra state, and its state dict has a copy of its weight."""

    def __init__(self, seed):
        super().__init__()
        self.weight, self.extra = nn.Parameter(ramp(2) * seed), {"seed": seed, "t": ramp(1) * seed}
        self.register_state_dict_post_hook(
            lambda _, state, at, __: state.update({f"{at}weight": state[f"{at}weight"].clone()})
        )

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@on_ranks(1, transports=AUTO)
def test_wrappers_hooks_and_extra_state(rank, tmp_path):
    inner = torch.compile(nn.Sequential(Unusual(3)), backend="eager")
    ash.save(nn.parallel.DistributedDataParallel(inner), tmp_path / "c")
    plain = nn.Sequential(Unusual(1))
    assert ash.load(tmp_path / "c", into=plain).missing == []
    assert plain[0].weight.tolist() == [3, 6] and plain[0].extra == {"seed": 3, "t": 3}
    ash.load(tmp_path / "c", into=torch.compile(plain := nn.Sequential(Unusual(1))))
    assert plain[0].weight.tolist() == [3, 6]


class Rotary(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("angles", ramp(3), persistent=False)


class Resettable(Rotary):
    def reset_parameters(self):
        super().reset_parameters()
        if hasattr(self, "angles"):
            self.angles.copy_(ramp(3))


def test_a_meta_models_other_buffers_get_real_values_or_an_error(tmp_path):
    ash.save(source := Rotary(), tmp_path / "c")
    with torch.device("meta"):
        good, bad = Resettable(), Rotary()
        good.bias.requires_grad_(False).label = "kept"
        ash.load(tmp_path / "c", into=good)
    assert torch.equal(good.angles, ramp(3)) and torch.equal(good.weight, source.weight)
    assert good.weight.requires_grad and not good.bias.requires_grad and good.bias.label == "kept"
    with pytest.raises(ash.AnyshardError, match="angles"):
        ash.load(tmp_path / "c", into=bad)
    assert bad.angles.is_meta


def test_groups_that_share_a_tensor_learning_rate_get_their_own_back(tmp_path):
    def build():
        model = nn.Linear(1, 1)
        groups = [{"params": [parameter]} for parameter in model.parameters()]
        return {"model": model, "optim": optim.Adam(groups, torch.tensor(1.0))}

    old, new = build(), build()
    old["optim"].param_groups[1]["lr"] = torch.tensor(2.0)
    ash.save(old, tmp_path / "c")
    ash.load(tmp_path / "c", into=new)
    assert [group["lr"] for group in new["optim"].param_groups] == [1, 2]
