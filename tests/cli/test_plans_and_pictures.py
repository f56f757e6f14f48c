import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

import anyshard as ash
from anyshard import patches
from anyshard.cli import make_app
from anyshard.geometry.notation import parse_mesh, parse_placements
from tests.support.examples import torchrun
from tests.support.jobs import on_ranks
from tests.support.tensors import ramp, sliced, world_mesh

MIB = 1 << 20


def anyshard(line, *more, code=0):
    result = CliRunner().invoke(
        make_app(), [*line.split(), *map(str, more)], catch_exceptions=False
    )
    assert result.exit_code == code, result.output
    return result.output


def test_notation():
    assert parse_mesh("dp=2, tp=2 @4") == ash.Mesh([[4, 5], [6, 7]], ("dp", "tp"))
    assert parse_mesh("2X1@3+1") == ash.Mesh([[3], [1]])
    assert parse_placements("r, S-1,S0:3+5,s1@4+2/2,F,F:0+3,P,P:avg") == [
        *(ash.Replicate(), ash.Shard(-1), ash.Shard(0, sizes=[3, 5])),
        *(ash.Shard(1, sections=[4, 2], multiple_of=2), ash.Flat(), ash.Flat([0, 3])),
        *(ash.Partial(), ash.Partial("avg")),
    ]


def test_the_plan_of_a_shape():
    line = "plan 4096x4096 --mesh 4 --from S0 --to-mesh 2@3 --to S1"
    found = json.loads(anyshard(f"{line} --json"))
    assert found["bytes_moved"] == 56 * MIB
    assert found["bytes_sent"] == {
        "0": 16 * MIB,
        "1": 16 * MIB,
        "2": 16 * MIB,
        "3": 8 * MIB,
        "4": 0,
    }
    assert found["bytes_received"]["4"] == 32 * MIB and found["busiest_link"]["bytes"] == 8 * MIB
    assert (found["rounds"], found["peak_staging_bytes"]) == (2, 32 * MIB)
    assert found["gather_and_broadcast"]["bytes_moved"] == (48 + 2 * 64) * MIB
    assert "bytes moved       56.0 MiB" in anyshard(line)


def test_the_plan_of_a_model_loads_no_torch(tmp_path):
    save_file(
        {"w": torch.ones(4, 4).half(), "b": torch.ones(4)}, path := tmp_path / "m.safetensors"
    )
    script = (
        "import sys, anyshard.cli as c\ntry: c.main()\nfinally: assert 'torch' not in sys.modules"
    )
    line = ["plan", path, "--mesh", "2", "--from", "S0", "--to", "S1"]
    done = subprocess.run([sys.executable, "-c", script, *line], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "1 tensor(s) lack a dim" in done.stdout and "bytes moved       32 B" in done.stdout


def test_thousands_of_ranks():
    found = json.loads(anyshard("plan 8192x8192 --mesh 2048 --from S0 --to S1 --json"))
    assert found["bytes_moved"] == 256 * MIB * 2047 // 2048 and len(found["bytes_received"]) == 2048
    assert 2 <= len(found["bytes_sent"]) < 2048


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("plan 8 --mesh two --from R --to R", "'two' is not a mesh"),
        ("plan 8 --mesh 2 --from R --to [bold]X", "'[bold]x' is not a placement"),
        ("plan 8 --mesh 2x2 --from R --to R", "needs 2 placement(s)"),
        ("plan 8 --mesh 2 --from S1 --to R", "does not have"),
        ("plan 8 --mesh 2 --from R --to R --dtype real", "--dtype must be"),
        ("plan ./absent.safetensors --mesh 2 --from R --to R", "absent.safetensors"),
        ("show 8 --mesh 99999x99999 --sharding R,R", "limit"),
        ("show eight --mesh 2 --sharding R", "not a shape"),
    ],
)
def test_mistakes(line, text):
    assert text in anyshard(line, code=2)


def test_a_picture_in_text():
    assert anyshard("show 40 --mesh 2x2 --sharding R,S0:10+30").splitlines()[1:5] == [
        "0             10                                        40",
        "┌─────────────┬─────────────────────────────────────────┐",
        "│             │                                         │",
        "│     0,2     │                   1,3                   │",
    ]


def test_pictures_are_in_colour_on_a_terminal_and_valid_svg(monkeypatch):
    sharding = ash.Sharding(ash.Mesh.from_shape((10, 10)), [ash.Shard(0), ash.Flat()])
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm-256color")
    for shape in [(7,), (30, 3, 50), (0, 2)]:
        picture = ash.visualize(shape, sharding)
        assert "\x1b[" in str(picture)
        texts = [node.text for node in ElementTree.fromstring(picture._repr_svg_())]
        assert f"{shape} as {sharding}" in texts  # which has < and > in it


def test_the_readmes_picture_is_current():
    drawn = anyshard("show 960x576 --mesh 2x2 --sharding S0@576+192+192,S1 --svg -")
    assert drawn == (Path(__file__).parents[2] / "docs/fused-qkv.svg").read_text()


@on_ranks(2, transports=["auto"])
def test_tensors_can_be_drawn(rank):
    x = sliced(ramp(4, 4), world_mesh(), ash.Shard(1))
    assert ash.visualize(x).svg() == ash.visualize(x.to_dtensor()).svg()
    assert ash.visualize(x).svg() == ash.visualize((4, 4), x.sharding).svg()


def test_doctor():
    done = torchrun(2, "-m", "anyshard", "doctor", "--json", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["ok"] and report["ranks"][1]["transports"] == {"shared memory": [0]}
    assert [row["change"] for row in report["patches"]] == [patch.change for patch in patches.ALL]
    assert {row["status"] for row in report["patches"]} == {"ok", "checked when used"}
