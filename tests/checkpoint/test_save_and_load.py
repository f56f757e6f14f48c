"""Saving and loading tensors and plain values."""

import collections
import math
import multiprocessing
import os
import random
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn

import anyshard as ash
from anyshard.formats.data_files import INDEX
from anyshard.formats.detect import open_checkpoint
from anyshard.formats.stored import DTYPES
from anyshard.formats.transactions.folder import FolderTransaction
from anyshard.rules import Fuse, Ignore, Rename, Split, Stack, Transpose
from tests.support import oracle
from tests.support.jobs import on_ranks, run_on_shared_job
from tests.support.reads import bytes_read
from tests.support.tensors import (
    assert_holds,
    bits,
    from_oracle,
    ramp,
    scattered,
    sliced,
    world_mesh,
)

AUTO = ("auto",)


def data_files(path):
    return sorted(Path(path).glob("*.safetensors"))


@on_ranks(1, 2, 3, 4, transports=AUTO)
def test_random_shardings_load_into_random_shardings(rank, tmp_path):
    rng, world = random.Random(4), dist.get_world_size()
    sources, targets, fulls = {}, {}, {}
    for i in range(60):
        shape, src, dst = oracle.random_move(rng, world)
        fulls[i] = (np.arange(math.prod(shape)) % 199.0 + 1).reshape(shape)
        old, new = (rng.choice([torch.float32, torch.float64, torch.float16]) for _ in range(2))
        sources[i] = from_oracle(fulls[i], src, old, strided=rng.random() < 0.5)
        targets[i] = from_oracle(np.full(shape, -7.0), dst, new, strided=rng.random() < 0.5)
    ash.save(sources, tmp_path / "c")
    ash.load(tmp_path / "c", into=targets, max_buffer_bytes=256)
    alone = ash.load(tmp_path / "c", group=ash.LOCAL)
    for i, full in fulls.items():
        assert_holds(targets[i], full)
        assert alone[i].shape == full.shape and (alone[i].double().numpy() == full).all()


@on_ranks(2, 3)
def test_each_rank_reads_about_what_it_needs(rank, tmp_path):
    mesh, world, full = world_mesh(), dist.get_world_size(), ramp(1031, 1500)
    ash.save({"w": sliced(full, mesh, ash.Shard(0))}, tmp_path / "c")
    layouts = [ash.Shard(0), ash.Shard(1), ash.Flat(), ash.Shard(1, sections=[900, 300, 300])]
    for placement in layouts:
        for cap in (1 << 20, 1 << 28):
            target = sliced(torch.zeros_like(full).double(), mesh, placement)
            before = bytes_read()
            ash.load(tmp_path / "c", into={"w": target}, max_buffer_bytes=cap)
            assert bytes_read() - before < 1.3 * full.nbytes / world, (placement, cap)
            assert torch.equal(target.full_tensor(), full.double())


@on_ranks(3, transports=AUTO)
def test_replicas_and_ties_are_stored_once_and_the_work_is_shared(rank, tmp_path):
    mesh, big = world_mesh(), ramp(1200, 1000)
    state = {"big": big, "tied": big, "same": sliced(ramp(300, 100), mesh, ash.Replicate())}
    state |= {f"small{i}": ramp(100, 100) + i for i in range(12)}
    ash.save(state, tmp_path / "c")
    sizes = [file.stat().st_size for file in data_files(tmp_path / "c")]
    assert len(sizes) == 3 and max(sizes) < 1.1 * min(sizes)
    assert sum(sizes) < 1.01 * 4 * (1200_000 + 30_000 + 120_000)
    loaded = ash.load(tmp_path / "c")
    assert loaded["tied"] is loaded["big"] and torch.equal(loaded["big"], big)
    files = map(load_file, data_files(tmp_path / "c"))
    assert sum(t.numel() for file in files for k, t in file.items() if k != INDEX) == 1350_000


@on_ranks(2, transports=AUTO)
def test_a_rank_with_two_boxes_gets_both_back(rank, tmp_path):
    def boxes(full):
        rows = [0, 4] if rank == 0 else [2]
        shards = [((row, 0), full[row : row + 2].clone()) for row in rows]
        return ash.ShardedTensor.from_local_shards(shards, full.shape)

    ash.save({"x": boxes(ramp(6, 3))}, tmp_path / "c")
    ash.load(tmp_path / "c", into={"x": (target := boxes(torch.zeros(6, 3)))})
    assert torch.equal(target.full_tensor(), ramp(6, 3))


@on_ranks(2, transports=AUTO)
def test_dtensors(rank, tmp_path):
    from torch.distributed import tensor as theirs

    mesh = theirs.init_device_mesh("cpu", (2,))
    ash.save({"x": theirs.distribute_tensor(ramp(5, 3), mesh, [theirs.Shard(0)])}, tmp_path / "c")
    target = theirs.distribute_tensor(torch.zeros(5, 3), mesh, [theirs.Shard(1)])
    ash.load(tmp_path / "c", into={"x": target})
    assert torch.equal(target.full_tensor(), ramp(5, 3))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_keeps_its_bits_with_no_process_group(tmp_path):
    generator, state = torch.Generator().manual_seed(0), {}
    for name, (itemsize, _) in DTYPES.items():
        raw = torch.randint(2 if name == "bool" else 256, (3, 5 * itemsize), generator=generator)
        state[name] = raw.to(torch.uint8).view(getattr(torch, name))
    state |= {"scalar": torch.tensor(3), "empty": torch.zeros(0, 4), "__metadata__": ramp(2)}
    state |= {"strided": scattered(ramp(3, 4)), "expanded": ramp(1, 3).expand(2, 3)}
    state["conjugate"] = state["complex64"].nan_to_num().conj()
    ash.save(state, tmp_path / "c")
    loaded = ash.load(tmp_path / "c")
    for key, tensor in state.items():
        assert (loaded[key].dtype, loaded[key].shape) == (tensor.dtype, tensor.shape)
        assert bits(loaded[key]) == bits(tensor), key
    assert torch.equal(load_file(*data_files(tmp_path / "c"))["int16"], state["int16"])


VALUES = {
    "step": 7,
    "numbers": [1.0, -0.0, math.inf, -math.inf, math.nan, 1e-320, 2**70, -(2**63), 1 + 2j, True],
    "tuple": (1, (2, [3, ()]), "x"),
    "keys": {1: "int", "1": "str", "a.b": 1, "a": {"b": 2}, 2**60: None},
    "odd": {(1, 2): 3, None: 4, 0.5: 5, False: 6},
    "empty": [{}, [], (), "", None],
    "nothing": None,
    "blank": {},
    "text": ["é\n\0", "\ud800", b"\0\xff", {"per_rank": 2}, {"tuple": []}],
    "per_rank": 3,
    "collections": [{3}, frozenset([1]), collections.Counter([5, 5]), collections.deque([1], 4)],
    "torch": [torch.bfloat16, torch.device("cuda", 1), torch.Size([2, 3])],
    "numpy": [np.float32(0.1), np.int64(3), np.arange(6, dtype=np.uint32).reshape(2, 3)],
    "path": Path("a/b"),
    "random": random.Random(0).getstate(),
}


def test_plain_values_come_back_as_they_were_asked_for_or_not(tmp_path):
    ash.save({**VALUES, "w": ramp(2), "mixed": (ramp(2), [3, ramp(1)], {})}, tmp_path / "c")
    loaded = ash.load(tmp_path / "c", into={"w": torch.zeros(2)})
    for key, value in VALUES.items():
        assert repr(loaded[key]) == repr(value), key
    assert repr(ash.load(tmp_path / "c")["mixed"]) == repr((ramp(2), [3, ramp(1)], {}))
    into = {"step": 0, "keys": {1: ""}, "mixed": (torch.zeros(2), [0, torch.zeros(1)], {})}
    loaded = ash.load(tmp_path / "c", into=into)
    assert into["step"] == 7 and into["keys"] == {1: "int"} and loaded["keys"] == VALUES["keys"]
    assert repr(into["mixed"]) == repr(loaded["mixed"]) == repr((ramp(2), [3, ramp(1)], {}))
    assert "w" not in loaded
    with pytest.raises(KeyError, match="into="):
        loaded["w"]


def test_unusual_tops_and_placeholders(tmp_path):
    ash.save(ramp(2), tmp_path / "bare")
    assert ash.load(tmp_path / "bare")[""].tolist() == [1, 2]
    ash.save({"step": 5, "model": {"w": ramp(1)}}, tmp_path / "c")
    ash.load(tmp_path / "c", into=(into := collections.OrderedDict(step=0, model=None)))
    assert into == {"step": 5, "model": None}
    with pytest.raises(ash.MismatchError, match="'epoch' is missing"):
        ash.load(tmp_path / "c", into=collections.OrderedDict(epoch=0))


def test_what_cannot_be_saved_is_refused_by_name(tmp_path):
    loop = {}
    loop["again"] = loop
    for state, words in [
        ({"a": {"f": print}}, r"'a\.f'.*without pickle"),
        ({"a": [object()]}, "'a'.*without pickle"),
        ({"a.b": ramp(1), "a": {"b": ramp(1)}}, r"both called 'a\.b'"),
        ({"m": torch.empty(2, device="meta")}, "'m' is on the meta device"),
        ({"s": ramp(2).to_sparse()}, "'s' must be a dense"),
        ({"k": {(1, 2): ramp(1)}}, "'k' holds tensors"),
        (loop, "contains itself"),
        ("a path", "the path comes second"),
    ]:
        with pytest.raises(ash.AnyshardError, match=words):
            ash.save(state, tmp_path / "c")
    with pytest.raises(TypeError, match="URL"):
        ash.save({}, "ftp://127.0.0.1/c")
    assert not os.listdir(tmp_path)


@on_ranks(2, transports=AUTO)
def test_state_that_differs_between_ranks_is_refused_by_name(rank, tmp_path):
    for state, words in [
        ({"fine": ramp(3), "rng": ramp(3) + rank}, "'rng' differs between ranks"),
        ({"cfg": {"seed": rank}}, r"'cfg\.seed' differs between ranks - rank 0: 0; rank 1: 1"),
        ({"x": ramp(2 + rank)}, "'x' in the state differs"),
        ({"x": 1 if rank else ramp(1)}, "'x' is two different kinds"),
        ({"x": 1 if rank else {"y": 1}}, "PerRank"),
        ({"x": print if rank else 1}, "without pickle"),
    ]:
        with pytest.raises(ash.AnyshardError, match=words):
            ash.save(state, tmp_path / "c")
    with pytest.raises(ash.MismatchError, match="path"):
        ash.save({}, tmp_path / f"c{rank}")
    assert not os.listdir(tmp_path)


@on_ranks(2, transports=AUTO)
def test_batch_norm_statistics_are_each_ranks_own_or_at_another_size_the_first_ranks(
    rank, tmp_path
):
    model = nn.BatchNorm1d(3)
    model.running_mean.fill_(rank + 5)
    ash.save({"model": model}, tmp_path / "c")
    ash.load(tmp_path / "c", into={"model": (fresh := nn.BatchNorm1d(3))})
    assert fresh.running_mean.tolist() == [rank + 5] * 3
    ash.load(tmp_path / "c", into={"model": fresh}, group=ash.LOCAL)
    assert fresh.running_mean.tolist() == [5, 5, 5]


@on_ranks(3, transports=AUTO)
def test_the_state_is_the_union_of_what_a_group_passes(rank, tmp_path):
    if rank:
        state = {"layers": {rank: ramp(4) * rank}, f"note{rank}": rank, "head": None}
        state["head"] = ramp(2) if rank == 2 else None
        ash.save(state, tmp_path / "c", group=ash.Mesh([1, 2]))
    dist.barrier()
    into = {"layers": {2 - rank: torch.zeros(4)}} if rank < 2 else None
    loaded = ash.load(tmp_path / "c", into=into)
    assert (loaded["note1"], loaded["note2"], loaded.unexpected) == (1, 2, [])
    assert "head" not in loaded
    assert rank == 2 or torch.equal(into["layers"][2 - rank], ramp(4) * (2 - rank))


class Loader:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = state


@on_ranks(2, transports=AUTO)
def test_per_rank_state_goes_back_to_its_rank(rank, tmp_path):
    loader = Loader(at=rank, seen={rank: 1}, order=ramp(2 + rank))
    state = {"rng": ash.PerRank(ramp(3) + rank), "loader": ash.PerRank(loader), "step": 1}
    ash.save({**state, "n": ash.PerRank((rank,))}, tmp_path / "c")
    fresh, box = Loader(at=None, seen={9: 9}), ash.PerRank()
    loaded = ash.load(tmp_path / "c", into={"loader": ash.PerRank(fresh), "n": box})
    assert repr(sorted(fresh.state.items())) == repr(sorted(loader.state.items()))
    assert torch.equal(loaded["rng"], ramp(3) + rank) and loaded["n"] == box.value == (rank,)
    ash.load(tmp_path / "c", into={"rng": ash.PerRank(rng := torch.zeros(3))})
    assert torch.equal(rng, ramp(3) + rank)
    assert dict(ash.load(tmp_path / "c", group=ash.LOCAL)) == {"step": 1}
    with pytest.raises(ash.MismatchError, match=r"'n' is missing.*saved by 2 rank"):
        ash.load(tmp_path / "c", into={"n": box}, group=ash.LOCAL)
    with pytest.raises(ash.MismatchError, match="ask for it with PerRank"):
        ash.load(tmp_path / "c", into={"loader": fresh})


@on_ranks(2, transports=AUTO)
def test_a_bad_fit_is_listed_before_anything_is_written(rank, tmp_path):
    saved = {"weight": ramp(4), "bias": ramp(2), "old": ramp(1)}
    ash.save({"model": saved, "ema": {"weight": ramp(4)}, "steps": 3}, tmp_path / "c")
    model = {"weight": torch.zeros(4), "bais": torch.zeros(2), "old": torch.zeros(3)}
    into = {"model": model if rank else {}, "step": 0}
    with pytest.raises(ash.MismatchError) as caught:
        ash.load(tmp_path / "c", into=into)
    for words in [
        "'model.bais' is missing (is it 'model.bias'?)",
        "'step' is missing (is it 'steps'?)",
        "'model.bias' is unexpected",
        "'model.old' has shape (1,) in the source, but (3,) in the target",
    ]:
        assert words in str(caught.value)
    assert "ema" not in str(caught.value)
    with pytest.raises(ash.MismatchError, match=r"'model\.old' has shape"):
        ash.load(tmp_path / "c", into=into, strict=False)
    assert not model["weight"].any()
    del model["old"]
    loaded = ash.load(tmp_path / "c", into=into, strict=False)
    assert loaded.missing == ["model.bais", "step"]
    assert loaded.unexpected == ["model.bias", "model.old"]
    assert torch.equal(model["weight"], ramp(4) * rank) and into["step"] == 0


def test_a_cast_with_no_right_result_and_a_bad_target_are_refused(tmp_path):
    ash.save({"z": ramp(2).to(torch.complex64)}, tmp_path / "c")
    with pytest.raises(TypeError, match="'z': complex64 cannot be cast"):
        ash.load(tmp_path / "c", into={"z": torch.zeros(2)})
    with pytest.raises(ValueError, match="share memory"):
        ash.load(tmp_path / "c", into={"z": torch.zeros(1).expand(2)})


@on_ranks(1, 3)
def test_rules_land_in_sharded_tensors(rank, tmp_path):
    q, k, both = ramp(300, 400), -ramp(100, 400), ramp(6, 10)
    experts = [ramp(200, 300) + e for e in range(3)]
    file = {"old.q": q, "old.k": k, "old.both": both, "old.stale": ramp(1)}
    file |= {f"old.e.{e}.w": w for e, w in enumerate(experts)}
    if rank == 0:
        save_file(file, tmp_path / "m.safetensors")
    dist.barrier()
    rules = [
        Rename("old.*", "*"),
        Ignore("stale"),
        Fuse(["q", "k"], "qk"),
        Split("both", ["a", "b"], dim=1, sizes=[7, 3]),
        Stack("e.{e}.w", "e.w"),
        Transpose("e.w"),
    ]
    wanted = {"qk": torch.cat([q, k]), "a": both[:, :7], "b": both[:, 7:]}
    wanted["e.w"] = torch.stack(experts).mT
    mesh = world_mesh()
    for placement in (ash.Shard(0), ash.Shard(1), ash.Flat(), ash.Replicate()):
        into = {key: sliced(torch.zeros(t.shape), mesh, placement) for key, t in wanted.items()}
        ash.load(tmp_path / "m.safetensors", into=into, rules=rules)
        assert all(torch.equal(into[key].full_tensor(), t) for key, t in wanted.items())
    loaded = ash.load(tmp_path / "m.safetensors", rules=rules)
    assert loaded.keys() == wanted.keys()
    assert all(torch.equal(loaded[key], t) for key, t in wanted.items())


@on_ranks(1, 2, transports=AUTO)
def test_async_saves_take_a_snapshot_and_land_in_order(rank, tmp_path):
    x, notes = sliced(torch.zeros(64, 8), world_mesh(), ash.Shard(0)), [0]
    state, saves = {"x": x, "b": torch.zeros(3, dtype=torch.int8), "notes": notes}, []
    for step in range(1, 5):
        x.to_local().fill_(step)
        notes[0] = step
        saves += [ash.async_save(state, tmp_path / name) for name in ("last", f"step{step}")]
        x.to_local().fill_(-1)
        notes[0] = -1
        assert x.full_tensor().eq(-1).all()
    assert saves[-1].result(60) is None and all(future.done() for future in saves)
    for name, step in [("last", 4), ("step1", 1), ("step3", 3)]:
        loaded = ash.load(tmp_path / name)
        assert loaded["x"].eq(step).all() and loaded["notes"] == [step]
    (tmp_path / "file").touch()
    with pytest.raises(ash.CheckpointError, match="is a file"):
        ash.async_save(state, tmp_path / "file").wait()


def return_during_a_save(path):
    commit = FolderTransaction.commit
    mock.patch.object(
        FolderTransaction, "commit", lambda *args: (time.sleep(0.3), commit(*args))
    ).start()
    ash.async_save({"x": ramp(3)}, path)


def test_a_child_of_multiprocessing_finishes_its_saves(tmp_path):
    context = multiprocessing.get_context("forkserver")
    child = context.Process(target=return_during_a_save, args=(tmp_path / "c",))
    child.start()
    child.join(60)
    assert torch.equal(ash.load(tmp_path / "c")["x"], ramp(3))


def save_rows(rank, path):
    ash.save({"x": sliced(ramp(7, 5), world_mesh(), ash.Shard(0))}, path)


def test_the_files_are_ordinary_safetensors(tmp_path):
    run_on_shared_job(2, "auto", save_rows, tmp_path / "c")
    first, second = map(load_file, data_files(tmp_path / "c"))
    assert torch.equal(torch.cat([first["x[0:4, 0:5]"], second["x[4:7, 0:5]"]]), ramp(7, 5))
    assert open_checkpoint(tmp_path / "c").shapes == {"x": (7, 5)}
