"""`anyshard inspect`, `verify`, `diff` and `convert`."""

import argparse
import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import anyshard as ash
from anyshard.cli import main
from tests.support.checkpointed_training import Net, train
from tests.support.damaged_checkpoints import FIXTURE, flip, flip_data
from tests.support.descriptors import descriptors_left
from tests.support.foreign_files import Packed, assert_same
from tests.support.tensors import ramp


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(*arguments, code=0):
        with pytest.raises(SystemExit) as caught:
            main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert caught.value.code == code, out + err
        return json.loads(out) if "--json" in arguments else out + err

    return command


def test_inspect_and_verify_load_no_torch():
    script = (
        "import atexit, runpy, sys; atexit.register(lambda: print('torch' in sys.modules));"
        "runpy.run_module('anyshard', run_name='__main__')"
    )
    for command, words in (("inspect", "in 2 boxes"), ("verify", "ok: anyshard")):
        line = [sys.executable, "-c", script, command, str(FIXTURE)]
        result = subprocess.run(line, capture_output=True, text=True, check=True, timeout=60)
        assert words in result.stdout and result.stdout.endswith("False\n")


def test_inspect(run):
    report = run("inspect", FIXTURE, "--json")
    assert report["tensors"]["rows"]["shape"] == [3, 2] and report["values"]["values.step"] == 7
    assert report["tensors"]["tied"]["tied_to"] == "model.bias"
    assert list(run("inspect", FIXTURE, "--entry", "model", "--json")["tensors"]) == [
        "weight",
        "bias",
    ]
    ash.save({"[red]x[/]\x1b[2J": ramp(1), "note": "[bold]"}, "c")
    text = run("inspect", "c")
    assert r"[red]x[/]\x1b[2J" in text and "'[bold]'" in text and "\x1b" not in text


@pytest.mark.parametrize("writer", [ash.save, torch.save])
def test_verify_takes_no_shortage_of_descriptors_for_damage(run, writer):
    writer({"a": ramp(100)}, "c")
    run("verify", "c")
    with descriptors_left(0):
        assert "ulimit -n" in run("verify", "c", "--json", code=2)["error"]


def test_verify(run, tmp_path):
    ash.save({"a": ramp(100), "b": ramp(100)}, "c")
    assert run("verify", "c", "--json")["checksums"] is True
    flip_data(file := next((tmp_path / "c").glob("*.safetensors")))
    (problem,) = run("verify", "c", "--json", code=1)["problems"]
    assert file.name in problem and "'b'" in problem
    file.unlink()
    assert f"{file.name} is missing" in run("verify", "c", code=1)
    save_file({"a": ramp(3)}, "m.safetensors")
    assert "no checksums" in run("verify", "m.safetensors")
    os.truncate("m.safetensors", 70)
    assert "truncated" in run("verify", "m.safetensors", code=1)
    torch.save({"a": ramp(10_000)[:2]}, "m.pt")
    run("verify", "m.pt")
    flip(tmp_path / "m.pt", 20_000)
    assert "CRC" in run("verify", "m.pt", code=1)


def test_shapes_that_no_file_records_get_a_warning(run):
    metadata = {"DCP_SHARDING_INFO": json.dumps({"w": {"saved_offsets": [0, 0]}})}
    os.mkdir("dcp")
    save_file({"w": ramp(2, 3)}, "dcp/shard-00001-model-00001-of-00001.safetensors", metadata)
    for command in (["verify", "dcp"], ["convert", "dcp", "out"], ["inspect", "dcp"]):
        assert "warning: the shapes in" in run(*command)
        assert "can't be checked" in run(*command, "--json")["warnings"][0]


def test_diff(run, tmp_path):
    nan = torch.tensor([float("nan"), 1.0])
    state = {"same": nan, "near": ramp(3), "shape": ramp(2), "dtype": ramp(2), "gone": ramp(1)}
    ash.save({**state, "big": torch.tensor([2**60]), "step": 1}, "a")
    state |= {
        "near": ramp(3) + torch.tensor([0, 0.5, 0]),
        "shape": ramp(3),
        "new": state.pop("gone"),
    }
    torch.save({**state, "dtype": ramp(2).half(), "big": torch.tensor([2**60 + 1]), "step": 2}, "b")
    found = {d["key"]: d for d in run("diff", "a", "b", "--json", code=1)["differences"]}
    assert {key: d["kind"] for key, d in found.items()} == {
        "near": "elements",
        "big": "elements",
        "shape": "shape",
        "dtype": "dtype",
        "gone": "only_first",
        "new": "only_second",
        "step": "value",
    }
    assert (found["near"]["elements"], found["near"]["largest"]) == (1, 0.5)
    (tmp_path / "rules.toml").write_text('[[rules]]\nrename = "gone"\nto = "new"')
    report = run("diff", "a", "b", "--atol", 0.5, "--rules", "rules.toml", "--json", code=1)
    assert [d["key"] for d in report["differences"]] == ["shape", "step"]
    assert "the same" in run("diff", FIXTURE, FIXTURE)


def test_convert_to_ours_keeps_everything(run):
    model = Net()
    train(model, optimizer := torch.optim.Adam(model.parameters()))
    ash.save({"model": model, "optim": optimizer, "step": (1, 2)}, "a")
    assert len(run("convert", "a", "b", "--max-shard-size", 64, "--json")["files"]) > 9
    run("verify", "b")
    run("diff", "a", "b")
    run("convert", "b", "c", "--dtype", "bf16")
    loaded = ash.load("c")
    assert loaded["model"]["head.weight"] is loaded["model"]["embed.weight"]
    assert torch.equal(loaded["model"]["body.bias"], model.body.bias.bfloat16())
    assert loaded["model"]["count"].dtype == torch.int64 and loaded["step"] == (1, 2)
    assert loaded["optim"]["state"]["model.body.bias"]["step"].dtype == torch.float32
    run("diff", "a", "c", code=1)
    run("diff", "a", "c", "--rtol", 0.01)
    run("convert", FIXTURE, "d")
    run("diff", FIXTURE, "d")


def test_convert_to_hugging_face(run, tmp_path):
    ash.save({"model": {"q": ramp(2, 3), "k": -ramp(1, 3), "n": torch.tensor(4)}, "step": 1}, "a")
    (tmp_path / "rules.json").write_text('{"rules": [{"fuse": ["q", "k"], "to": "qk"}]}')
    (tmp_path / "mine.json").write_text('{"torch_dtype": "float32"}')
    options = ["--entry", "model", "--rules", "rules.json"]
    run("convert", "a", "b", "--to", "hf", "--dtype", "float16", "--config", "mine.json", *options)
    expected = {"qk": torch.cat([ramp(2, 3), -ramp(1, 3)]).half(), "n": torch.tensor(4)}
    assert_same(load_file("b/model.safetensors"), expected)
    run("diff", "a", "b", "--atol", 0, *options)
    (tmp_path / "b/tokenizer.json").write_text("{}")
    run("convert", "b", "c", "--to", "huggingface", "--max-shard-size", "10B")
    assert len(os.listdir("c")) == 5 and "the same" in run("diff", "b", "c")
    assert json.loads((tmp_path / "c/config.json").read_text()) == {"torch_dtype": "float16"}
    assert "--entry model" in run("convert", "a", "d", "--to", "hf")


def test_mistakes_get_a_message_and_exit_code_2(run, tmp_path):
    ash.save({"w": ramp(100)}, "a")
    (tmp_path / "text").write_text("hello, world")
    for arguments, words in [
        (["inspect", "nowhere"], "does not exist"),
        (["verify", "nowhere"], "does not exist"),
        (["inspect", "."], "there is no checkpoint in"),
        (["inspect", "text"], "neither safetensors nor torch.save"),
        (["inspect", "a", "--entry", "model"], "no tensors under 'model'"),
        (["diff", "a", "nowhere"], "does not exist"),
        (["convert", "a", "a"], "own folder"),
        (["convert", "a", "text"], "is a file"),
        (["convert", "a", "text/below"], "cannot write"),
        (["convert", "a", "b", "--dtype", "int8"], "--dtype must be"),
        (["convert", "a", "b", "--max-shard-size", "big"], "like '5GB'"),
        (["convert", "a", "b", "--rules", "text"], "cannot read the rules"),
        (["convert", "a", "b", "--to", "hf", "--config", "text"], "not a JSON"),
    ]:
        assert words in run(*arguments, code=2)
        assert words in run(*arguments, "--json", code=2)["error"]
    assert "Missing argument" in run("diff", "a", code=2)
    flip_data(next((tmp_path / "a").glob("*.safetensors")))
    assert "checksum" in run("convert", "a", "b", code=2)
    assert sorted(os.listdir()) == ["a", "text"]


def test_weights_with_attributes_are_compared(run):
    for name, weight in (("a.pt", ramp(2)), ("b.pt", -ramp(2))):
        weight.note = "text"
        torch.save({"w": weight}, name)
    assert "2 of 2 elements differ" in run("diff", "a.pt", "b.pt", code=1)
    run("convert", "a.pt", "c")
    assert ash.load("c")["w"].equal(ramp(2))


@pytest.mark.parametrize("entry", [ramp(2).as_subclass(Packed), argparse.Namespace()])
def test_what_cannot_be_read_is_an_error(run, tmp_path, entry):
    torch.save({"model": {"w": ramp(2)}, "odd": entry}, "a.pt")
    torch.save(entry, "whole.pt")
    for command in (["verify", "a.pt"], ["diff", "a.pt", "a.pt"], ["convert", "a.pt", "b"]):
        assert "'odd'" in run(*command, "--json", code=2)["error"]
    assert "refers to" in run("verify", "whole.pt", code=2) and not os.path.exists("b")
    assert "'odd' is left out" in run("inspect", "a.pt")
    (tmp_path / "rules.json").write_text('{"rules": [{"ignore": "odd"}]}')
    run("convert", "a.pt", "b", "--entry", "model")
    run("diff", "a.pt", "b", "--entry", "model")
    run("diff", "a.pt", "a.pt", "--rules", "rules.json")


def test_only_an_answer_has_exit_code_1(run):
    ash.save({"w": ramp(1)}, "a")
    with mock.patch("anyshard.checkpoint.diff.Comparison.run", side_effect=KeyError("bug")):
        assert "Traceback" in run("diff", "a", "a", code=2)
    save_file({"w": ramp(1)}, "a/model.safetensors")
    assert "more than one set" in run("verify", "a", code=2)


def test_records_of_buffers_are_no_difference_and_no_weights(run):
    model = torch.nn.Linear(1, 1)
    model.register_buffer("angles", ramp(2), persistent=False)
    ash.save(model, "a"), ash.save(model.state_dict(), "b")
    assert "plain values" not in run("convert", "a", "c", "--to", "hf")
    run("diff", "a", "b"), run("diff", "a", "c")
