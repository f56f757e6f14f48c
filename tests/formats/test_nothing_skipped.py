"""Folders with two sets of weights, and entries that can't be read."""

import json
import os

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import anyshard as ash
from anyshard import cli
from anyshard.rules import Ignore
from tests.support.foreign_files import Packed
from tests.support.tensors import ramp


def write(folder, name, value):
    """Writes one tensor under a file's name, or under an index's."""
    state = {"w": torch.tensor(value)}
    if name.endswith(".json"):
        shard = f"{name.replace('.', '_')}-00001-of-00001.safetensors"
        (folder / name).write_text(json.dumps({"weight_map": {"w": shard}}))
        name = shard
    (torch.save if name.endswith(".bin") else save_file)(state, folder / name)


@pytest.mark.parametrize("writers", [(ash.save, ash.export), (ash.export, ash.save)])
def test_no_writer_puts_its_weights_beside_another_kind(writers, tmp_path):
    first, second = writers
    first({"w": ramp(1)}, tmp_path)
    before = sorted(os.listdir(tmp_path))
    with pytest.raises(ash.CheckpointError, match=r"holds a.*Write to another folder"):
        second({"w": -ramp(1)}, tmp_path)
    assert sorted(os.listdir(tmp_path)) == before and ash.load(tmp_path)["w"] == 1


@pytest.mark.parametrize("stem", ["model", "diffusion_pytorch_model"])
@pytest.mark.parametrize("plain", ["safetensors", "safetensors.index.json"])
@pytest.mark.parametrize(
    "variant", ["ema.safetensors", "ema.safetensors.index.json", "safetensors.index.ema.json"]
)
def test_plain_weights_come_before_a_variant(stem, plain, variant, tmp_path):
    write(tmp_path, f"{stem}.{variant}", 2)
    assert ash.load(tmp_path)["w"] == 2
    write(tmp_path, f"{stem}.{plain}", 1)
    assert ash.load(tmp_path)["w"] == 1 and ash.load(tmp_path / f"{stem}.{variant}")["w"] == 2


@pytest.mark.parametrize(
    "names",
    [
        ("model.safetensors", "model.safetensors.index.json"),
        ("model.safetensors", "adapter_model.safetensors"),
        ("pytorch_model.bin", "diffusion_pytorch_model.safetensors"),
        ("net.safetensors", "net.ema.safetensors.index.json"),
        ("model.safetensors.index.ema.json", "model.safetensors.index.fp16.json"),
    ],
)
def test_a_reader_does_not_choose_between_two_sets(names, tmp_path):
    for value, name in enumerate(names):
        write(tmp_path, name, value)
    with pytest.raises(ash.CheckpointError, match="more than one set of weights") as caught:
        ash.load(tmp_path)
    for value, name in enumerate(names):
        assert name in str(caught.value) and ash.load(tmp_path / name)["w"] == value


def test_a_checkpoint_with_a_model_beside_it_opens_by_name_and_in_its_run(tmp_path):
    run = ash.CheckpointManager(tmp_path, signals=())
    run.save(1, {"w": torch.tensor(1)})
    write(folder := tmp_path / "step-00000001", "model.safetensors", 2)
    with pytest.raises(ash.CheckpointError, match=r"anyshard\.json, model\.safetensors"):
        ash.load(folder)
    assert ash.load(folder / "anyshard.json")["w"] == run.load()["w"] == 1


def test_tensors_with_attributes_are_read(tmp_path):
    state = {"tensor": ramp(2), "parameter": nn.Parameter(ramp(3))}
    for tensor in state.values():
        tensor.note, tensor.loader = "text", os.getcwd
    torch.save(state, tmp_path / "m.pt")
    loaded = ash.load(tmp_path / "m.pt")
    assert loaded["tensor"].equal(ramp(2)) and loaded["parameter"].equal(ramp(3))


@pytest.mark.parametrize("make", [torch.clone, nn.Parameter])
def test_a_tensor_in_an_attribute_is_not_passed_over(make, tmp_path):
    for scale in (1, 2):
        (weight := make(ramp(2))).scale = torch.tensor(scale)
        torch.save({"w": weight}, tmp_path / f"{scale}.pt")
    with pytest.raises(SystemExit, match="2"):
        cli.main(["diff", str(tmp_path / "1.pt"), str(tmp_path / "2.pt")])
    assert ash.load(tmp_path / "1.pt")["w"].equal(ramp(2))


def test_a_state_dict_is_never_loaded_with_a_gap(tmp_path):
    model = {"w": ramp(2), "q": ramp(2).as_subclass(Packed)}
    torch.save({"model": model, "step": 1}, file := tmp_path / "m.pt")
    with pytest.raises(ash.MismatchError, match=r"'model\.q' is missing.*Packed"):
        ash.load(file)
    with pytest.raises(ash.MismatchError, match=r"'model\.q' is unexpected"):
        ash.load(file, into={"model": {"w": torch.zeros(2)}})
    assert ash.load(file, strict=False).missing == ["model.q"]
    assert ash.load(file, rules=[Ignore("*.q")])["model.w"].equal(ramp(2))
    ash.load(file, into={"model": {"w": torch.zeros(2)}}, rules=[Ignore("*.q")])
