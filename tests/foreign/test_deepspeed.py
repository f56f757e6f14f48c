"""Checkpoints that the real DeepSpeed writes, against its own converter and its own next steps."""

import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import anyshard as ash
from tests.foreign import deepspeed_runs as runs
from tests.support.jobs import Job

VARIANTS = [
    *((stage, dtype, None) for stage in (1, 2, 3) for dtype in ("float32", "bfloat16", "float16")),
    (2, "float32", {"offload_optimizer": {"device": "cpu", "pin_memory": False}}),
    (3, "float32", {"sub_group_size": 50}),
    (3, "float32", {"stage3_param_persistence_threshold": 0}),
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a run's folder, and the losses of the steps after its last checkpoint."""
    made = {}
    with Job(3) as job:

        def run(stage, dtype="float32", zero=None):
            if (key := (stage, dtype, str(zero))) not in made:
                folder = tmp_path_factory.mktemp("deepspeed") / "run"
                made[key] = folder, job.run(runs.train_and_save, folder, stage, dtype, zero)[0]
                if stage:
                    job.run(runs.consolidated, folder)
            return made[key]

        yield run


@pytest.fixture(scope="module")
def pair():
    with Job(2) as job:
        yield job


def copy_of(saved, stage, tmp_path):
    return shutil.copytree(saved(stage)[0], tmp_path / "run")


def command(*arguments):
    line = [sys.executable, "-m", "anyshard", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(("stage", "dtype", "zero"), VARIANTS)
def test_the_weights_are_those_of_deepspeeds_converter(saved, stage, dtype, zero):
    folder, _ = saved(stage, dtype, zero)
    expected, loaded = torch.load(f"{folder}.pt"), ash.load(folder, group=ash.LOCAL)
    initial = runs.new_model().state_dict()
    assert loaded["model"].keys() == initial.keys()
    if stage == 1:  # whose frozen weights the converter leaves out
        expected |= {k: t.to(getattr(torch, dtype)) for k, t in initial.items() if "frozen" in k}
    assert expected.keys() == initial.keys()
    for key, tensor in expected.items():  # the converter makes floats of everything
        assert torch.equal(loaded["model"][key].float(), tensor.float()), key
    assert loaded["model"]["conv.weight"].dtype == torch.float32
    assert (loaded["global_steps"], loaded["epoch"]) == (runs.STEPS, 4)


def resume(rank, folder, is_sharded=True):
    model = runs.new_model(seed=1)
    if is_sharded:
        ash.fully_shard(model.conv)
        ash.fully_shard(model)
    optimizer, losses = runs.new_optimizer(model), []
    ash.load(folder, into={"model": model, "optim": optimizer})
    for step in (runs.STEPS, runs.STEPS + 1):
        (loss := model(runs.batch(step))).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(runs.mean_of(loss) if is_sharded else loss.item())
    return losses


@pytest.mark.parametrize(
    ("stage", "zero"), [(0, None), (1, None), (2, None), (3, None), (3, {"sub_group_size": 50})]
)
def test_a_run_goes_on_as_in_deepspeed_at_another_size(saved, pair, stage, zero):
    folder, expected = saved(stage, "float32", zero)
    assert pair.run(resume, folder)[0] == pytest.approx(expected, abs=1e-5)
    assert resume(0, folder, is_sharded=False) == pytest.approx(expected, abs=1e-5)


def test_a_bare_model_takes_the_weights_of_any_step(saved):
    folder, _ = saved(3)
    ash.load(folder, into=(last := runs.new_model(seed=1)))
    ash.load(folder / "global_step1", into=(first := runs.new_model(seed=1)))
    assert torch.equal(last.conv.weight, torch.load(f"{folder}.pt")["conv.weight"])
    assert not torch.equal(last.conv.weight, first.conv.weight)


@pytest.mark.parametrize("stage", [2, 3])
def test_the_commands_take_a_run_and_import_no_deepspeed(saved, tmp_path, stage):
    folder, _ = saved(stage)
    for arguments in (("inspect", folder), ("verify", folder)):
        assert (done := command(*arguments)).returncode == 0, done.stderr
    done = command("convert", folder, tmp_path / "model", "--to", "huggingface")
    assert done.returncode == 0, done.stderr
    expected = torch.load(f"{folder}.pt")
    found = safetensors.torch.load_file(tmp_path / "model/model.safetensors")
    assert found.keys() >= expected.keys() - {"head.weight"}
    assert all(torch.equal(found[key].float(), expected[key].float()) for key in found)

    assert (done := command("convert", folder, tmp_path / "ours")).returncode == 0, done.stderr
    assert resume(0, tmp_path / "ours", is_sharded=False) == pytest.approx(
        saved(stage)[1], abs=1e-5
    )
    assert command("diff", folder, tmp_path / "ours").returncode == 0
    assert command("diff", folder, folder / "global_step1").returncode == 1
    program = "import anyshard, sys; anyshard.load(sys.argv[1]); exit('deepspeed' in sys.modules)"
    subprocess.run([sys.executable, "-c", program, folder], check=True, timeout=120)


@pytest.mark.parametrize("stage", [1, 3])
def test_any_missing_file_or_file_of_another_step_is_named(saved, tmp_path, stage):
    folder = copy_of(saved, stage, tmp_path)
    for file in sorted((folder / "global_step2").iterdir()):
        kept = file.read_bytes()
        file.unlink()
        with pytest.raises(ash.CheckpointError, match=file.name):
            ash.load(folder)
        shutil.copy(folder / "global_step1" / file.name, file)
        with pytest.raises(ash.CheckpointError, match="different steps"):
            ash.load(folder, into=runs.new_model())
        file.write_bytes(kept)


def test_steps_are_told_apart_by_the_weights_and_not_by_a_trainers_tag(pair, tmp_path):
    pair.run(runs.train_with_sgd, tmp_path)
    assert ash.load(tmp_path)["global_steps"] == runs.STEPS
    shutil.copy(tmp_path / "global_step100/mp_rank_00_model_states.pt", tmp_path / "global_step101")
    with pytest.raises(ash.CheckpointError, match="different steps"):
        ash.load(tmp_path)


def test_older_optimizer_files_of_stage_3_come_with_a_warning(saved, tmp_path):
    folder = copy_of(saved, 3, tmp_path)
    for file in (folder / "global_step1").glob("*_optim_states.pt"):
        shutil.copy(file, folder / "global_step2")
    with pytest.warns(UserWarning, match="different steps"):
        ash.load(folder, into=runs.new_model())


@pytest.mark.parametrize("stage", [2, 3])
def test_a_run_without_its_frozen_weights_says_so(saved, pair, tmp_path, stage):
    pair.run(runs.save_without_frozen_parameters, tmp_path / "run", stage)
    result = command("convert", tmp_path / "run", tmp_path / "model.safetensors")
    assert "exclude_frozen_parameters" in result.stderr
    with pytest.raises(ash.MismatchError):
        ash.load(tmp_path / "run", into=runs.new_model())
    whole = command("convert", saved(stage)[0], tmp_path / "whole.safetensors")
    assert whole.returncode == 0 and not whole.stderr


def test_a_16_bit_run_without_zero_says_why_it_has_no_optimizer(saved):
    folder, model = saved(0, "bfloat16")[0], runs.new_model()
    with pytest.raises(ash.MismatchError, match="optimizer of a 16-bit run is not read"):
        ash.load(folder, into={"model": model, "optim": runs.new_optimizer(model)})


@pytest.mark.parametrize("stage", [2, 3])
def test_a_flipped_bit_in_the_weights_is_found(saved, tmp_path, stage):
    folder = copy_of(saved, stage, tmp_path)
    file = folder / "global_step2/zero_pp_rank_0_mp_rank_00_optim_states.pt"
    data = bytearray(file.read_bytes())
    data[data.index(torch.load(f"{saved(stage)[0]}.pt")["embed.weight"][0].numpy().tobytes())] ^= 1
    file.write_bytes(data)
    assert command("verify", folder).returncode == 1
    with pytest.raises(ash.CheckpointError, match="CRC"):
        ash.load(folder, into=runs.new_model())


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("mp_rank_01_model_states.pt", "tensor or pipeline parallelism"),
        ("layer_01-model_00-model_states.pt", "pipeline parallelism"),
        ("expp_rank_0_mp_rank_00_optim_states.pt", "expert parallelism"),
    ],
)
def test_other_kinds_of_parallelism_are_refused(saved, tmp_path, name, cause):
    folder = copy_of(saved, 1, tmp_path)
    (folder / "global_step2" / name).touch()
    with pytest.raises(ash.CheckpointError, match=cause):
        ash.load(folder)


def test_one_file_of_stage_3_is_not_taken_for_the_model(saved, tmp_path):
    file = saved(3)[0] / "global_step2/zero_pp_rank_0_mp_rank_00_model_states.pt"
    done = command("convert", file, tmp_path / "model", "--to", "huggingface")
    assert done.returncode and "global_step2" in done.stderr and "ZeRO 3" in done.stderr
    assert not (tmp_path / "model").exists()
