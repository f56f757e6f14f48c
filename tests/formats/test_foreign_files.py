"""Reading other people's files, and exporting Hugging Face's."""

import argparse
import json
import os
import pickle
import shutil
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn

import anyshard as ash
from anyshard.cli import main
from anyshard.formats import detect
from anyshard.formats.detect import open_checkpoint
from anyshard.rules import Split, Transpose
from tests.support.checkpointed_training import Net, everything, shard, train
from tests.support.damaged_checkpoints import flip
from tests.support.foreign_files import TENSORS, assert_same
from tests.support.fuzz import FOREIGN
from tests.support.jobs import on_ranks, run_on_shared_job
from tests.support.stateful import Holder
from tests.support.tensors import bits, ramp, scattered, sliced, world_mesh

AUTO = ("auto",)


def write_shards(folder, save=save_file, names="model-{}-of-00002.safetensors"):
    homes = {key: names.format("00001" if key == "a" else "00002") for key in TENSORS}
    for name in set(homes.values()):
        save({key: TENSORS[key] for key in homes if homes[key] == name}, folder / name)
    index = folder / f"{names.replace('-{}-of-00002', '')}.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    return index


def test_a_file_an_index_and_a_cache_folder(tmp_path):
    save_file(TENSORS, tmp_path / "one.safetensors")
    assert_same(ash.load(tmp_path / "one.safetensors"), TENSORS)
    cache = tmp_path / "models--owner--name"
    for name in ("blobs", "refs", "snapshots/old", "snapshots/abc"):
        (cache / name).mkdir(parents=True)
    (cache / "refs/main").write_text("abc")
    index = write_shards(snapshot := cache / "snapshots/abc")
    for number, file in enumerate(list(snapshot.iterdir())):
        file.rename(cache / "blobs" / str(number))
        file.symlink_to(f"../../blobs/{number}")
    for place in (index, snapshot, cache):
        assert_same(ash.load(place), TENSORS)
    assert open_checkpoint(index).tensors["b"][1:3] == ((4,), "bfloat16")
    write_shards(tmp_path, torch.save, "pytorch_model-{}-of-00002.bin")
    assert_same(ash.load(tmp_path), TENSORS)


def test_damaged_hugging_face_folders(tmp_path):
    index, second = write_shards(tmp_path), tmp_path / "model-00002-of-00002.safetensors"
    for homes, words in [
        ({"a": "../elsewhere.safetensors"}, "not a file inside"),
        ({"a": second.name}, "'a' is in .* but it is not"),
        ([], "index.json is corrupt"),
    ]:
        index.write_text(json.dumps({"weight_map": homes}))
        with pytest.raises(ash.CheckpointError, match=words):
            ash.load(tmp_path)
    good = second.read_bytes()
    for data, words in [
        (good[:-1], "truncated"),
        (good[:20], "truncated"),
        (b"", "truncated|corrupt"),
        (good + b"x", "corrupt"),
        (b"\xff" * 8 + good[8:], "the limit is"),
        (good.replace(b"[4]", b"[5]"), "'b' should take"),
        (good.replace(b"BF16", b"XF16"), "unsupported dtype"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ]:
        second.write_bytes(data)
        with pytest.raises(ash.CheckpointError, match=f"{second.name}.*({words})"):
            ash.load(second)
    second.unlink()
    index.unlink()
    with pytest.raises(FileNotFoundError, match=second.name):
        ash.load(tmp_path)


def test_only_what_looks_like_a_hub_id_is_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("runs")
    assert detect.hub_id("owner/name") == ("owner/name", "", None)
    assert detect.hub_id("hf://runs/name@v1") == ("runs/name", "", "v1")
    assert detect.hub_id("hf://o/m/unet/a@refs/pr/1") == ("o/m", "unet/a", "refs/pr/1")
    assert detect.hub_id("hf://o/m/./lr=1e-4@v1+fp16") == ("o/m", "lr=1e-4", "v1+fp16")
    for place in ("runs/step9", Path("a/b"), "./a/b", "a/b/c", "a", "a/model.safetensors"):
        assert detect.hub_id(place) is None


@pytest.mark.parametrize("is_zip", [True, False])
def test_torch_save_files(is_zip, tmp_path):
    base = ramp(300, 400)
    tensors = {
        **TENSORS,
        "base": base,
        "tied": base,
        "columns": base[:, 7:9],
        "turned": base.T,
        "scattered": scattered(ramp(3, 4, 5)),
        "expanded": ramp(1, 3).expand(4, 3),
        "parameter": nn.Parameter(ramp(2)),
        "empty": torch.zeros(0, 3),
    }
    if is_zip:
        tensors["fp8"] = ramp(4, dtype=torch.float8_e4m3fn)
    values = {"step": 3, "more": [(1, b"x", b""), {2}, torch.float16, torch.Size([1]), None]}
    torch.save(
        {"model": tensors, **values}, tmp_path / "m.pt", _use_new_zipfile_serialization=is_zip
    )
    loaded = ash.load(tmp_path / "m.pt", max_buffer_bytes=1 << 16)
    assert_same(loaded["model"], {key: tensor.detach() for key, tensor in tensors.items()})
    assert loaded["model"]["tied"] is loaded["model"]["base"]
    assert {key: loaded[key] for key in values} == values
    if is_zip:
        flip(tmp_path / "m.pt", 200_000)
        with pytest.raises(ash.CheckpointError, match=r"m\.pt is corrupt"):
            ash.load(tmp_path / "m.pt")
    os.truncate(tmp_path / "m.pt", 300_000)
    with pytest.raises(ash.CheckpointError, match=r"m\.pt is truncated"):
        ash.load(tmp_path / "m.pt")


def test_an_ordinary_pytorch_checkpoint_resumes(tmp_path):
    model, other = Net(), Net(seed=1)
    train(model, optimizer := torch.optim.Adam(model.parameters(), 0.3))
    torch.save({"model": model.state_dict(), "optim": optimizer.state_dict()}, tmp_path / "m.pt")
    target = torch.optim.Adam(other.parameters())
    ash.load(tmp_path / "m.pt", into={"model": other, "optim": target})
    assert everything(other, target) == everything(model, optimizer)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickles_run_no_code_and_exhaust_nothing(tmp_path):
    torch.save({"w": ramp(1), "x": MakesAFolder(tmp_path / "made")}, tmp_path / "m.pt")
    (tmp_path / ".metadata").write_bytes(pickle.dumps(MakesAFolder(tmp_path / "made")))
    torch.save(MakesAFolder(tmp_path / "made"), tmp_path / "all.pt")
    for place in (tmp_path / "all.pt", tmp_path):
        with pytest.raises(ash.CheckpointError, match=r"refers to posix\.mkdir"):
            ash.load(place)
    with pytest.raises(KeyError, match=r"refers to posix\.mkdir"):
        ash.load(tmp_path / "m.pt")["x"]
    assert not (tmp_path / "made").exists()
    for data in (b"Nr\xff\xff\xff\x7f.", b"\x8e" + b"\xff" * 7 + b"\x00", b"", b"N."):
        (tmp_path / ".metadata").write_bytes(data)
        with pytest.raises(ash.CheckpointError, match=r"\.metadata is truncated or corrupt"):
            ash.load(tmp_path)
    nested = [0] * 1000
    for _ in range(5):
        nested = [nested] * 1000
    for state, words in [({"x": nested}, "more than"), ({"x": ramp(1).expand(1 << 40)}, "repeats")]:
        torch.save(state, tmp_path / "m.pt")
        with pytest.raises(ash.AnyshardError, match=words):
            ash.load(tmp_path / "m.pt")


def save_with_dcp(rank, path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model = shard(Net(), "pytorch")
    optimizer = torch.optim.AdamW(model.parameters(), 0.3)
    train(model, optimizer, 2)
    weights, moments = get_state_dict(model, optimizer)
    odd = {"step": 5, "betas": (1, 2), "list": [ramp(2), 3], "object": MakesAFolder(path / "made")}
    dcp.save({"model": weights, "optim": moments, **odd}, checkpoint_id=path / "dcp")
    writer = dcp.HuggingFaceStorageWriter(str(path / "hf"), save_distributed=True)
    dcp.save({"w": weights["body.weight"]}, storage_writer=writer)
    return everything(model, optimizer)


def load_from_dcp(rank, path):
    model = shard(Net(seed=1), "ours")
    optimizer = torch.optim.AdamW(model.parameters())
    loaded = ash.load(path / "dcp", into={"model": model, "optim": optimizer})
    assert (loaded["step"], loaded["betas"]) == (5, (1, 2)) and "object" not in loaded
    return everything(model, optimizer)


def test_dcp_metadata_from_a_python_that_pickles_enums_by_name(tmp_path, monkeypatch):
    import torch.distributed.checkpoint as dcp

    monkeypatch.setattr(
        dcp.metadata._MEM_FORMAT_ENCODING,
        "__reduce_ex__",
        lambda member, _: (getattr, (type(member), member.name)),
    )
    dcp.save({"w": ramp(3)}, checkpoint_id=tmp_path, no_dist=True)
    assert b"getattr" in (tmp_path / ".metadata").read_bytes()
    assert torch.equal(ash.load(tmp_path)["w"], ramp(3))


def test_dcp_folders(tmp_path):
    saved = run_on_shared_job(2, "auto", save_with_dcp, tmp_path)[0]
    assert run_on_shared_job(3, "auto", load_from_dcp, tmp_path) == [saved] * 3
    assert repr(ash.load(tmp_path / "dcp")["list"]) == repr([ramp(2), 3])
    (file, *_) = (tmp_path / "hf").rglob("*.safetensors")
    with pytest.warns(UserWarning, match="shapes .* can't be checked"):
        assert bits(ash.load(file.parent)["w"]) == saved[0]["body.weight"]
    os.truncate(file := tmp_path / "dcp" / "__1_0.distcp", 100)
    with pytest.raises(ash.CheckpointError, match=f"{file.name} is truncated"):
        ash.load(tmp_path / "dcp")
    assert not (tmp_path / "made").exists()


@on_ranks(1, 3)
def test_export_streams_any_sharding_into_files(rank, tmp_path):
    mesh, full = world_mesh(), {"rows": ramp(50, 31), "columns": ramp(7, 40), "flat": ramp(9, 5)}
    placements = {"rows": ash.Shard(0), "columns": ash.Shard(1), "flat": ash.Flat()}
    state = {key: sliced(full[key], mesh, placements[key]) for key in full}
    plain = {"ids": torch.arange(3), "scalar": torch.tensor(2.0), "empty": torch.zeros(0, 2)}
    state |= {**plain, "tied": state["flat"]}
    (tmp_path / "notes.txt").touch()
    for size, count in (("1KB", 3), (1 << 20, 1), (3000, 2)):
        rules = [Transpose("columns"), Split("rows", ["top", "bottom"])]
        options = {"max_shard_size": size, "max_buffer_bytes": 512, "config": {"layers": 1}}
        ash.export(state, tmp_path, dtype=torch.float16, rules=rules, **options)
        expected = {"top": full["rows"][:25], "bottom": full["rows"][25:], **plain}
        expected |= {"columns": full["columns"].T, "flat": full["flat"], "tied": full["flat"]}
        expected = {k: t.half() if t.is_floating_point() else t for k, t in expected.items()}
        files = list(tmp_path.glob("*.safetensors"))
        assert len(files) == count and len(os.listdir(tmp_path)) == count + 2 + (count > 1)
        assert_same({k: t for file in files for k, t in load_file(file).items()}, expected)
        assert_same(ash.load(tmp_path), expected)
    assert json.loads((tmp_path / "config.json").read_text()) == {"layers": 1, "dtype": "float16"}


def tiny_llama():
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=31, num_hidden_layers=2, tie_word_embeddings=True, **sizes
    )
    return transformers.LlamaForCausalLM(config).eval()


def export_llama(rank, path):
    model, mesh = tiny_llama(), world_mesh()
    for module in (*model.model.layers, model):
        ash.fully_shard(module, mesh=mesh)
    ash.export(model, path, max_shard_size="5KB")
    dist.barrier()


def test_from_pretrained_opens_an_export_with_the_same_logits(tmp_path):
    import transformers

    run_on_shared_job(2, "auto", export_llama, tmp_path / "hf")
    opened, info = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "hf", output_loading_info=True
    )
    tokens = torch.arange(8)[None]
    assert torch.equal(opened(tokens).logits, tiny_llama()(tokens).logits)
    assert not any(info.values()) and opened.config.architectures == ["LlamaForCausalLM"]
    assert "lm_head.weight" not in open_checkpoint(tmp_path / "hf").tensors


@pytest.mark.parametrize("is_zip", [True, False])
def test_an_object_that_needs_its_code_blocks_only_its_own_entry(is_zip, tmp_path):
    odd = {"args": argparse.Namespace(a=ramp(2)), "maker": MakesAFolder(tmp_path / "made")}
    odd |= {"set": {Path("a")}, "keys": {Path("a"): 1}, "class": dict, "model": nn.Linear(1, 1)}
    odd |= {
        "array": np.array([{}]),
        "sparse": ramp(2).to_sparse(),
        "default": defaultdict(int, a=1),
    }
    state = {"weights": TENSORS, "step": 3, "notes": {"epoch": 1, **odd}, **odd}
    torch.save(state, file := tmp_path / "m.pt", _use_new_zipfile_serialization=is_zip)
    into = {"weights": {key: torch.zeros_like(tensor) for key, tensor in TENSORS.items()}}
    loaded = ash.load(file, into=into)
    assert_same(into["weights"], TENSORS)
    assert (loaded["step"], loaded["notes"]) == (3, {"epoch": 1})
    assert set(ash.load(file)) == {"weights", "step", "notes"} and not (tmp_path / "made").exists()
    for asked in ({"args": 0}, {"args": {"a": ramp(2)}}, {"notes": Holder(epoch=0)}):
        with pytest.raises(ash.MismatchError, match=r"args.* refers to argparse\.Namespace"):
            ash.load(file, into=asked)


def test_dtypes_of_less_than_a_byte(tmp_path):
    packed = torch.arange(6, dtype=torch.uint8).view(2, 3).view(torch.float4_e2m1fn_x2)
    save_file({"w": packed}, tmp_path / "m.safetensors")
    assert_same(ash.load(tmp_path), {"w": packed})
    ash.export({"w": packed}, tmp_path / "again")
    assert_same(load_file(tmp_path / "again/model.safetensors"), {"w": packed})
    entries = {"six": ("F6_E2M3", [4], [0, 3]), "b": ("U8", [1], [3, 4])}
    fields = ("dtype", "shape", "data_offsets")
    text = json.dumps({key: dict(zip(fields, e, strict=True)) for key, e in entries.items()})
    (tmp_path / "m.safetensors").write_bytes(
        len(text).to_bytes(8, "little") + text.encode() + b"abc\7"
    )
    loaded = ash.load(tmp_path)
    assert loaded["b"].tolist() == [7]
    with pytest.raises(KeyError, match="F6_E2M3"):
        loaded["six"]


def test_an_export_replaces_a_model_whose_index_is_damaged(tmp_path):
    ash.export(TENSORS, tmp_path, max_shard_size=1)
    os.truncate(tmp_path / "model.safetensors.index.json", 20)
    ash.export({"a": ramp(2), "d": ramp(3)}, tmp_path, max_shard_size=1)
    assert_same(ash.load(tmp_path), {"a": ramp(2), "d": ramp(3)})
    assert len(os.listdir(tmp_path)) == 3


def test_a_list_is_never_returned_with_a_gap_and_honest_repeats_load(tmp_path):
    odd = {
        "list": [1.0, np.array([{}]), 3.0],
        "keys": {1.5: Path()},
        "raw": ramp(2).untyped_storage(),
    }
    fine = {"rows": [[0] * 1000] * 600, "hashes": {2**63 + n: n for n in range(10_000)}}
    torch.save({**odd, **fine}, file := tmp_path / "m.pt")
    assert dict(ash.load(file)) == fine
    with pytest.raises(ash.MismatchError, match=r"'list'.* refers to a NumPy array"):
        ash.load(file, into={"list": []})


@pytest.mark.parametrize("save", [save_file, torch.save])
def test_large_tensors_are_read_on_threads_and_a_flipped_bit_is_still_found(
    save, tmp_path, request
):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    state = {"a": ramp(3000, 1000), "b": ramp(7), "c": ramp(1500, 1001)}
    save(state, file := tmp_path / "weights")
    exact = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
    cast = {key: tensor.double() if key == "b" else tensor.clone() for key, tensor in exact.items()}
    for into in (exact, cast):
        reports = []
        assert list(
            ash.load(file, into, progress=lambda *pair, to=reports: to.append(pair))
        ) == list(state)
        assert all(torch.equal(into[key].float(), state[key]) for key in state)
        assert into["a"]._version and reports[-1][0] == reports[-1][1] and len(reports) > 2
    if save is torch.save:
        data = bytearray(file.read_bytes())
        data[len(data) // 2] ^= 1
        file.write_bytes(data)
        for into in (exact, cast):
            with pytest.raises(ash.CheckpointError, match="fail their CRC"):
                ash.load(file, into)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_conversion_checks_crcs_whatever_its_order(stage, tmp_path):
    run = shutil.copytree(FOREIGN / f"zero{stage}", tmp_path / "run")
    weights = ash.load(run)["model"]
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["convert", str(run), str(tmp_path / "sound"), "--to", "hf"])
    assert_same(load_file(tmp_path / "sound/model.safetensors"), dict(sorted(weights.items())))
    file = run / "zero_pp_rank_0_mp_rank_00_optim_states.pt"
    file.write_bytes(
        file.read_bytes().replace(weights["embed.weight"][1].numpy().tobytes(), bytes(28))
    )
    with pytest.raises(SystemExit, match=r"^[12]$"):
        main(["convert", str(run), str(tmp_path / "damaged"), "--to", "hf"])
