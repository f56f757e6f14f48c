"""One `torch.save` file of DTensors for each rank, as PyTorch's FSDP2 and verl leave them."""

import shutil
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import anyshard as ash
from anyshard.cli import main
from tests.support.fuzz import FOREIGN
from tests.support.jobs import on_ranks, run_on_shared_job


def new_model(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 5), nn.Linear(5, 3))
    model.register_buffer("shift", torch.randn(3))
    return model


def take_step(model, optimizer, step):
    inputs = torch.randn(4, 5, generator=torch.Generator().manual_seed(step))
    (loss := (model(inputs) - model.shift).square().mean()).backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def dense_run(steps):
    optimizer = torch.optim.AdamW((model := new_model()).parameters(), 0.05)
    return model, [take_step(model, optimizer, step) for step in range(steps)]


def train_as_verl(rank, root, layout):
    model, size = new_model(), dist.get_world_size()
    mesh = init_device_mesh(
        "cpu",
        (size,) if layout == "flat" else (2, 2),
        mesh_dim_names=("a", "b")[: 1 + (layout != "flat")],
    )
    if layout == "tensor":
        parallelize_module(model, mesh["b"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        mesh = mesh["a"]
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05, foreach=False)
    for step in (1, 2):
        take_step(model, optimizer, step - 1)
        (folder := root / f"global_step_{step}/actor").mkdir(parents=True, exist_ok=True)
        extra = {
            "lr_scheduler": {"last_epoch": step},
            "rng": {"cpu": torch.randn(2) + rank, "numpy": np.random.get_state()},
        }
        states = {
            "model": model.state_dict(),
            "optim": optimizer.state_dict(),
            "extra_state": extra,
        }
        for name, state in states.items():
            torch.save(state, folder / f"{name}_world_size_{size}_rank_{rank}.pt")
    (root / "latest_checkpointed_iteration.txt").write_text("2")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folders = {layout: tmp_path_factory.mktemp(layout) for layout in ("flat", "hybrid", "tensor")}
    for layout, folder in folders.items():
        run_on_shared_job(4, "auto", train_as_verl, folder, layout)
    return folders


def resume(rank, folder):
    model = ash.fully_shard(new_model(seed=1))
    optimizer = torch.optim.AdamW(model.parameters(), 1.0)
    ash.load(folder, into={"model": model, "optim": optimizer})
    return [take_step(model, optimizer, step) for step in (2, 3)]


@pytest.mark.parametrize("layout", ["flat", "hybrid", "tensor"])
def test_a_run_resumes_at_another_size_and_converts(runs, tmp_path, layout):
    assert run_on_shared_job(3, "auto", resume, runs[layout])[0] == pytest.approx(
        dense_run(4)[1][2:], abs=1e-5
    )
    for arguments in (
        ["verify", runs[layout]],
        ["convert", runs[layout], tmp_path, "--to", "huggingface"],
    ):
        with pytest.raises(SystemExit, match=r"^0$"):
            main(list(map(str, arguments)))
    torch.testing.assert_close(dict(ash.load(tmp_path)), dict(dense_run(2)[0].state_dict()))


@pytest.mark.parametrize("layout", ["flat", "hybrid"])
def test_a_missing_file_or_one_of_another_step_or_rank_is_an_error(runs, tmp_path, layout):
    folder = shutil.copytree(runs[layout] / "global_step_2/actor", tmp_path / "actor")
    for file in sorted(folder.iterdir()):
        kept = file.read_bytes()
        file.unlink()
        with pytest.raises(ash.CheckpointError, match=f"lacks rank {file.stem[-1]}'s file"):
            ash.load(folder)
        if layout == "hybrid" or "model" not in file.name:  # weights alone bear no step
            shutil.copy(runs[layout] / "global_step_1/actor" / file.name, file)
            with pytest.raises(ash.CheckpointError, match="different steps"):
                ash.load(folder)
        file.write_bytes(kept)
    shutil.copy(folder / "model_world_size_4_rank_2.pt", folder / "model_world_size_4_rank_1.pt")
    with pytest.raises(ash.CheckpointError, match="another rank's file"):
        ash.load(folder)


def test_one_ranks_file_is_not_taken_for_the_model(runs):
    file = runs["flat"] / "global_step_2/actor/model_world_size_4_rank_0.pt"
    with pytest.raises(ash.MismatchError, match="only one rank's part"):
        ash.load(file, into=new_model())


WHOLE = torch.arange(35.0).reshape(5, 7)


def save_odd_layouts(rank, folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "data"))
    state = {
        "twice": distribute_tensor(WHOLE, mesh, [Shard(1), Shard(1)]),
        "copies": distribute_tensor(WHOLE, mesh, [Replicate(), Replicate()]),
        "tiny": distribute_tensor(WHOLE[:1], mesh, [Shard(0), Shard(0)]),
        "sum": DTensor.from_local(WHOLE, mesh, [Partial(), Replicate()]),
        "own": WHOLE + rank,
        "own_view": torch.cat([torch.zeros(2000), torch.tensor([rank, 0])])[:-1],
        "position": rank,
        "ran_out": rank == 2,
        "experts": distribute_tensor(WHOLE + rank // 2, mesh["data"], [Shard(0)]),
        "in_each_stage": distribute_tensor(WHOLE, mesh["data"], [Shard(0)]),
    }
    stage = {f"stage{rank // 2}": distribute_tensor(WHOLE + rank // 2, mesh["data"], [Shard(0)])}
    counted = {"layers.0": state["experts"]}
    kinds = {"odd": state, "stages": stage | counted, "mixed": stage | {"twice": state["twice"]}}
    for name, saved in kinds.items():
        (folder / name).mkdir(exist_ok=True)
        torch.save(saved, folder / name / f"shard_{rank:02}.pt")


def test_odd_layouts_are_read_and_what_has_no_one_value_is_left_out(tmp_path):
    run_on_shared_job(4, "auto", save_odd_layouts, tmp_path)
    loaded = ash.load(tmp_path / "odd", strict=False)
    expected = dict.fromkeys(("twice", "copies", "in_each_stage"), WHOLE) | {"tiny": WHOLE[:1]}
    torch.testing.assert_close(dict(loaded), expected)
    causes = {"sum": "partial sum", "own": "differs between the ranks", "experts": "another tensor"}
    for key, cause in causes.items():
        with pytest.raises(ash.MismatchError, match=cause):
            ash.load(tmp_path / "odd", into={key: torch.empty(5, 7)})
    stages = dict(ash.load(tmp_path / "stages", strict=False))
    torch.testing.assert_close(stages, {"stage0": WHOLE, "stage1": WHOLE + 1})
    torch.testing.assert_close(dict(ash.load(tmp_path / "mixed")), stages | {"twice": WHOLE})


@on_ranks(3, transports=("auto",))
def test_a_value_that_differs_in_one_file_is_left_out_on_every_rank(rank, tmp_path):
    weight = distribute_tensor(WHOLE, init_device_mesh("cpu", (3,)), [Shard(0)])
    state = {"w": weight, "epoch": 2, "ran_out": rank == 1, "workers": {0: rank, 1: 5}}
    state |= {"mixed": [torch.ones(2), rank], "of_the_first": None if rank else {"best": 3}}
    state |= {"loader": {"position": rank} if rank else None, "stream": {"at": 1} if rank else {}}
    torch.save(state | ({"late": 4} if rank == 2 else {}), tmp_path / f"rank_{rank}.pt")
    ash.barrier()
    loaded = ash.load(tmp_path, into={"w": weight})
    assert (loaded["epoch"], loaded["workers"], loaded["of_the_first"]) == (2, {1: 5}, {"best": 3})
    assert len(ash.load(tmp_path, strict=False)["mixed"]) == 1
    for key in ("ran_out", "loader", "stream", "late"):
        with pytest.raises(KeyError, match="differs between the ranks' files"):
            loaded[key]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    "name",
    ["trainer_rank0.pt", "lora_rank16.pt", "latest", "latest_checkpointed_iteration.txt"],
)
def test_a_file_that_is_named_like_a_runs_does_not_hide_a_folders_weights(tmp_path, name):
    dcp.save({"w": WHOLE}, checkpoint_id=tmp_path / "dcp", no_dist=True)
    (tmp_path / "plain").mkdir()
    safetensors.torch.save_file({"w": WHOLE}, tmp_path / "plain/weights.safetensors")
    for folder in (tmp_path / "dcp", tmp_path / "plain"):
        torch.save({"w": -WHOLE}, folder / name)
        assert torch.equal(ash.load(folder)["w"], WHOLE)


def test_a_numbered_file_of_data_is_no_damaged_checkpoint(tmp_path):
    (tmp_path / "tokens_0.bin").write_bytes(bytes(100))
    with pytest.raises(ash.CheckpointError, match="there is no checkpoint"):
        ash.load(tmp_path)


def test_a_bare_state_dict_keeps_what_lies_beside_its_base_model(tmp_path):
    state = {"model.embed.weight": WHOLE, "lm_head.weight": WHOLE + 1}
    for rank in range(2):
        torch.save(state, tmp_path / f"rank_{rank}.pt")
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["convert", str(tmp_path), str(tmp_path / "out"), "--to", "huggingface"])
    torch.testing.assert_close(dict(ash.load(tmp_path / "out")), state)


def test_numpys_arrays_are_read_as_in_a_trainers_random_state(tmp_path):
    state = np.random.RandomState(3).get_state()
    arrays = {
        "columns": np.asfortranarray(WHOLE.numpy()),
        "big": np.arange(3, dtype=">i4"),
        "mean": np.float64(0.5),
    }
    torch.save({"numpy": state, **arrays, "objects": np.array([{}])}, tmp_path / "rng_state.pth")
    loaded = ash.load(tmp_path / "rng_state.pth")
    (generator := np.random.RandomState()).set_state(loaded["numpy"])
    assert generator.rand() == np.random.RandomState(3).rand()
    assert all(np.array_equal(loaded[key], array) for key, array in arrays.items())
    assert "objects" not in loaded


@pytest.mark.parametrize("odd", [{np.int64(3): "cat"}, [{np.int64(3)}], {(1, np.int8(2)): 3}])
def test_numpys_numbers_as_keys_leave_the_rest_of_a_file_readable(tmp_path, odd):
    torch.save({"w": WHOLE, "labels": odd}, tmp_path / "model.pt")
    torch.testing.assert_close(dict(ash.load(tmp_path / "model.pt")), {"w": WHOLE})


def test_numpys_numbers_are_read_as_python_2_pickled_them(tmp_path):
    dtype = b"cnumpy\ndtype\nU\x02f8K\x00K\x01\x87R(K\x03U\x01<tb"
    number = b"cnumpy.core.multiarray\nscalar\n%bU\x08%b\x86R" % (dtype, np.float64(0.1).tobytes())
    with zipfile.ZipFile(tmp_path / "old.pt", "w") as file:
        file.writestr("old/data.pkl", b"\x80\x02}U\x04best" + number + b"s.")
    assert ash.load(tmp_path / "old.pt")["best"] == 0.1


def checkpointable(whole, boxes):
    """A buffer with these boxes of rows, and a row of padding before each."""
    rows = [torch.cat([whole[:1] * 0 - 1, whole[start:stop]]) for start, stop in boxes]
    tensor = torch.cat(rows) if rows else whole[:0].clone()
    tensor.global_shape = tuple(whole.shape)
    tensor.global_offsets = tuple((start, 0) for start, _ in boxes)
    tensor.local_offsets = tuple((sum(map(len, rows[:n])) + 1, 0) for n in range(len(rows)))
    tensor.local_sizes = tuple((stop - start, 7) for start, stop in boxes)
    return tensor


def save_and_load_checkpointable(rank, folder):
    saved, wanted = [[(3, 5), (0, 1)], [(1, 3)], []][rank], [[(0, 2)], [(2, 5)], [(0, 2)]][rank]
    ash.save({"w": checkpointable(WHOLE, saved)}, folder / "saved")
    assert torch.equal(ash.load(folder / "saved")["w"], WHOLE)
    ash.load(folder / "saved", into={"w": (target := checkpointable(WHOLE * 0, wanted))})
    assert torch.equal(target, checkpointable(WHOLE, wanted))
    ash.export({"w": target}, folder / "exported")
    assert torch.equal(ash.load(folder / "exported")["w"], WHOLE)
    with pytest.raises(ash.MismatchError, match="leave a gap"):
        ash.save({"w": checkpointable(WHOLE, [(rank, rank + 1)])}, folder / "gap")
    with pytest.raises(ash.MismatchError, match="differs between ranks"):
        ash.save({"w": target if rank else WHOLE}, folder / "mixed")


def test_a_checkpointable_tensor_is_its_boxes_of_a_whole(tmp_path):
    run_on_shared_job(3, "auto", save_and_load_checkpointable, tmp_path)


@pytest.mark.parametrize("name", ["dtensors-2.11", "dtensors-2.16"])
def test_other_releases_of_pytorch_describe_meshes_otherwise(name):
    """Two ranks' files, each with WHOLE sharded by rows and by columns."""
    torch.testing.assert_close(dict(ash.load(FOREIGN / name)), {"rows": WHOLE, "columns": WHOLE})
