"""Saves that are cut short, and checkpoints that are damaged."""

import errno
import fcntl
import json
import os
import random
import resource
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import xxhash

import anyshard as ash
from anyshard.checkpoint import mapped
from anyshard.formats import data_files, manifest, safetensors
from anyshard.formats.detect import open_checkpoint
from anyshard.formats.transactions.folder import FolderTransaction
from tests.support.damaged_checkpoints import (
    FIXTURES,
    flip,
    flip_data,
    save_and_die,
    uniform,
    value_at,
)
from tests.support.jobs import DIED, Job, on_ranks, run_on_shared_job
from tests.support.tensors import ramp, sliced, world_mesh

AUTO = ("auto",)


@pytest.mark.parametrize(
    "victim, function, count, after, is_new, outcome",
    [
        (1, "write", 1, False, False, 1),
        (1, "write", 2, True, False, 1),
        (1, "fsync", 1, True, False, 1),
        (0, "listdir", 1, False, False, 1),
        (0, "write", 2, True, False, 1),
        (0, "replace", 1, False, False, 1),
        (0, "replace", 1, True, False, 2),
        (0, "unlink", 1, True, False, 2),
        (1, "write", 2, True, True, None),
        (0, "rename", 1, False, True, None),
        (0, "rename", 1, True, True, 2),
    ],
)
def test_a_killed_save_leaves_the_old_or_the_new(
    victim, function, count, after, is_new, outcome, tmp_path
):
    path = tmp_path / "c"
    if not is_new:
        ash.save(uniform(1), path)
    with Job(2) as job:
        results = job.run(save_and_die, path, victim, function, count, after, may_die=True)
    assert results[victim] == DIED and results[1 - victim] == (victim,)
    assert (value_at(path) if path.exists() else None) == outcome
    if victim == 0:
        path.mkdir(exist_ok=True)
    ash.save(uniform(3), path)
    assert value_at(path) == 3 and len(os.listdir(path)) == 2 and os.listdir(tmp_path) == ["c"]


@on_ranks(2, transports=AUTO)
def test_a_full_disk_leaves_the_old_checkpoint(rank, tmp_path):
    mesh, path = world_mesh(), tmp_path / "c"
    ash.save(uniform(1, mesh), path)
    before, limits = sorted(os.listdir(path)), resource.getrlimit(resource.RLIMIT_FSIZE)
    dist.barrier()
    try:
        if rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        with pytest.raises(
            OSError, match=r"cannot write .*00001\.safetensors.*unchanged"
        ) as caught:
            ash.save(uniform(2, mesh), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch.object(os, "replace", side_effect=full), pytest.raises(OSError, match="space"):
        ash.save(uniform(2, mesh), path)
    dist.barrier()
    assert value_at(path) == 1 and sorted(os.listdir(path)) == before


def test_data_is_on_disk_before_the_manifest_counts_and_old_data_goes_last(tmp_path):
    ash.save(uniform(1), tmp_path)
    events = []

    def watch(name):
        def watched(target, *rest, real=getattr(os, name)):  # noqa: B008
            place = os.readlink(f"/proc/self/fd/{target}") if name == "fsync" else target
            events.append((name, Path(place).suffix))
            return real(target, *rest)

        return mock.patch.object(os, name, watched)

    with watch("fsync"), watch("replace"), watch("unlink"):
        ash.save(uniform(2), tmp_path)
    assert events == [
        ("fsync", ".safetensors"),
        ("fsync", ".partial"),
        ("fsync", ""),
        ("replace", ".partial"),
        ("fsync", ""),
        ("unlink", ".safetensors"),
        ("unlink", ""),  # the lock
    ]


def test_other_files_are_never_deleted(tmp_path):
    ash.save(uniform(1), tmp_path / "c")
    (own,) = (tmp_path / "c").glob("*.safetensors")
    names = ["notes.txt", "model.safetensors", f"{own.name}.bak", "anyshard-best.safetensors"]
    for name in names:
        (tmp_path / "c" / name).write_text(name)
    rewrite(tmp_path / "c", lambda c: c["files"].append({**c["files"][0], "name": "notes.txt"}))
    ash.save(uniform(2), tmp_path / "c")
    assert all((tmp_path / "c" / name).read_text() == name for name in names) and not own.exists()
    (tmp_path / "c" / manifest.NAME).write_text("damaged")
    ash.save(uniform(3), tmp_path / "c")
    assert value_at(tmp_path / "c") == 3 and len(os.listdir(tmp_path / "c")) == 6
    (tmp_path / manifest.NAME).write_text('{"mine": 1}')
    with pytest.raises(ash.CheckpointError, match="not a checkpoint's manifest"):
        ash.save(uniform(1), tmp_path)


def test_saves_to_one_path_take_turns(tmp_path, monkeypatch):
    path = tmp_path / "deep" / "c"
    threads = [threading.Thread(target=ash.save, args=(uniform(v), path)) for v in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert value_at(path) in range(4) and len(os.listdir(path)) == 2
    assert os.listdir(path.parent) == ["c"]
    monkeypatch.setenv("ANYSHARD_TIMEOUT", "0.1")
    with FolderTransaction(str(path), 1), pytest.raises(ash.CheckpointError, match="still saving"):
        ash.save(uniform(5), path)


def test_a_folder_that_appears_during_a_first_save_is_shared(tmp_path):
    path, real = tmp_path / "c", os.replace

    def replace(*args):
        path.mkdir(exist_ok=True)
        (path / "config.json").touch()
        real(*args)

    with mock.patch.object(os, "replace", replace):
        ash.save(uniform(1), path)
    assert value_at(path) == 1 and len(os.listdir(path)) == 3 and os.listdir(tmp_path) == ["c"]


DAMAGE = {
    "is missing": Path.unlink,
    "is truncated": lambda file: os.truncate(file, file.stat().st_size - 1),
    "header fails": lambda file: flip(file, 30),
    "fail their checksum. The targets may be partly written": flip_data,
    "index fails": lambda file: flip(file, -1),
    "not a regular file": lambda file: (file.unlink(), os.mkfifo(file)),
}


@on_ranks(2, transports=AUTO)
def test_a_damaged_file_is_named_on_every_rank(rank, tmp_path):
    mesh = world_mesh()
    for number, (words, damage) in enumerate(DAMAGE.items()):
        ash.save(uniform(1, mesh), path := tmp_path / str(number))
        (file,) = path.glob("*00001.safetensors")
        dist.barrier()
        if rank == 0:
            damage(file)
        dist.barrier()
        for dim in (0, 1):
            target = sliced(torch.zeros(600, 1000), mesh, ash.Shard(dim))
            with pytest.raises(ash.CheckpointError, match=f"{file.name}.*{words}"):
                ash.load(path, into={"x": target})
            assert "partly" in words or not target.to_local().any()
    with pytest.raises(FileNotFoundError, match="nowhere"):
        ash.load(tmp_path / "nowhere")


def rewrite(path, change):
    """Edits a manifest and signs it again, as the format's page describes."""
    envelope = json.loads((path / manifest.NAME).read_text())
    change(envelope["content"])
    text = json.dumps(envelope["content"], separators=(",", ":"))
    envelope["checksum"] = xxhash.xxh3_64_hexdigest(text.encode())
    (path / manifest.NAME).write_text(json.dumps(envelope, indent=2))


def first(content):
    return content["tensors"][0]


def box(content):
    return first(content)["boxes"][0]


def grow(content):
    first(content)["shape"] = box(content)["sizes"] = [1 << 24]
    box(content).update(block=1 << 24, checksums="00" * 32)


def save_as_version_1(path):
    """{"a": ramp(4), "b": ramp(4), "step": 7}, with its boxes in the manifest."""
    ash.save({"a": ramp(4), "b": ramp(4), "step": 7}, path)
    stored = open_checkpoint(path)

    def list_the_boxes(content):
        for tensor in content["tensors"]:
            ((_, _, start, _, _, block, sums, _),) = (
                (part, *part.extent) for part in stored.tensors[tensor["path"][0]].boxes
            )
            place = {"file": 0, "start": start, "block": block, "checksums": sums.hex()}
            tensor.update(boxes=[{"offsets": [0], "sizes": [4], **place}], sharding=None)

    rewrite(path, list_the_boxes)
    (file := path / manifest.NAME).write_text(file.read_text().replace('n": 2', 'n": 1', 1))
    assert ash.load(path)["b"].tolist() == [1, 2, 3, 4]


LIES = {
    "inside its folder": lambda c: c["files"][0].update(name="../outside.safetensors"),
    "not a file inside": lambda c: c["files"][0].update(name="/outside.safetensors"),
    "beyond the limits": lambda c: first(c).update(shape=[1 << 50] * 3),
    "appears twice": lambda c: c["tensors"].append(first(c)),
    "unknown dtype": lambda c: first(c).update(dtype="load"),
    "is tied to": lambda c: first(c).update(tied_to="a"),
    "corrupt: 'eval'": lambda c: c["values"][0].update(value={"eval": "1"}),
    "dtype of numbers": lambda c: c["values"][0].update(value={"numpy": ["O", [1], ""]}),
    "below a tensor": lambda c: first(c).update(path=["step", "w"]),
}
LIES_OF_1 = {
    "lacks the box": lambda c: first(c).update(shape=[1 << 50]),
    "or the end of": grow,
    "is truncated": lambda c: (grow(c), c["tensors"].pop(), c["files"][0].update(size=1 << 30)),
    "overlaps another tensor": lambda c: c["tensors"].append({**first(c), "path": ["z"]}),
    "that overlap": lambda c: first(c)["boxes"].append(box(c)),
    "has a box of": lambda c: box(c).update(offsets=[1]),
    "not listed": lambda c: box(c).update(file=9),
    "lacks a checksum": lambda c: box(c).update(checksums=""),
    "block": lambda c: box(c).update(block=1 << 40),
    "start": lambda c: box(c).update(start=-1),
}
LIES_OF_2 = {
    "larger than its files": lambda c: first(c).update(shape=[1 << 50]),
    "is truncated": lambda c: c["files"][0].update(size=1 << 30),
    "index lacks the box": lambda c: first(c).update(shape=[3]),
    "header fails": lambda c: c["files"][0].update(header_size=c["files"][0]["header_size"] + 20),
    "index fails": lambda c: c.update(page=1),
    "lacks the box": lambda c: first(c).pop("sharding"),
    "out of range": lambda c: first(c).update(sharding=5),
    "not listed": lambda c: c["meshes"][0].update(files=[3]),
    "file 1 is not": lambda c: (c["files"].append(None), c["meshes"][0].update(files=[1])),
    "more stripes": lambda c: first(c).update(stripes=9),
    "is partial": lambda c: c["shardings"][0].update(placements=[["Partial", {}]]),
    "a dim that": lambda c: c["shardings"][0].update(placements=[["Shard", {"dim": 3}]]),
}


@pytest.mark.parametrize(
    "version, words", [*((1, w) for w in LIES | LIES_OF_1), *((2, w) for w in LIES | LIES_OF_2)]
)
def test_a_manifest_that_lies_is_refused(version, words, tmp_path):
    if version == 1:
        save_as_version_1(tmp_path)
    else:
        ash.save({"a": ramp(4), "b": ramp(4), "step": 7}, tmp_path)
    rewrite(tmp_path, (LIES | (LIES_OF_1 if version == 1 else LIES_OF_2))[words])
    with pytest.raises(ash.CheckpointError, match=f"anyshard[.-].*{words}"):
        ash.load(tmp_path)


def test_a_damaged_manifest_is_refused(tmp_path):
    ash.save({"a": ramp(4), "step": 7}, tmp_path)
    file = tmp_path / manifest.NAME
    good = file.read_text()
    for text, words in [
        (good.replace('"value":7', '"value":8'), "fails its checksum"),
        (good.replace('"version":2', '"version":3'), "version 3.*upgrade"),
        (good[:-20], "corrupt"),
        ("[" * 100_000, "corrupt"),
    ]:
        file.write_text(text)
        with pytest.raises(ash.CheckpointError, match=rf"anyshard\.json.*{words}"):
            ash.load(tmp_path)
    os.truncate(file, manifest.MAX_MANIFEST_BYTES + 1)
    with pytest.raises(ash.CheckpointError, match="the limit is"):
        ash.load(tmp_path)
    file.unlink()
    with pytest.raises(FileNotFoundError, match=r"anyshard\.json is missing"):
        ash.load(tmp_path)


def fixture_state(rank):
    """What the FIXTURES were saved from, on two ranks. Never save them again."""
    mesh, model = world_mesh(), torch.nn.Linear(3, 2)
    model.load_state_dict({"weight": ramp(2, 3), "bias": ramp(2)})
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    model(ramp(3)).sum().backward()
    optimizer.step()
    return {
        "model": model,
        "optim": optimizer,
        "rows": sliced(ramp(3, 2, dtype=torch.bfloat16), mesh, ash.Shard(0)),
        "tied": model.bias,
        "wide": ramp(2, dtype=torch.complex128),
        "own": ash.PerRank(rank + 10),
        "values": {"step": 7, 3: (float("inf"), b"\1", 2**64, {1})},
    }


def added_in_version_2(rank):
    """Each kind of sharding that its manifest can list, and a tensor of a rank's own."""
    placements = {"flat": ash.Flat(), "sections": ash.Shard(1, sections=[2, 3])}
    rows = [((row, 0), ramp(3, 5)[row : row + 1]) for row in ([0, 2], [1])[rank]]
    return {
        **{key: sliced(ramp(3, 5), world_mesh(), each) for key, each in placements.items()},
        "boxes": ash.ShardedTensor.from_local_shards(rows, (3, 5)),
        "striped": ramp(3, 5),
        "rng": ash.PerRank(ramp(2) + rank),
    }


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
@on_ranks(2, transports=AUTO)
def test_every_version_still_opens(rank, fixture, tmp_path):
    path = shutil.copytree(fixture, tmp_path / str(rank))
    model = torch.nn.Linear(3, 2)
    into = {"model": model, "optim": (optimizer := torch.optim.SGD(model.parameters(), 1.0))}
    ash.load(path, into=into, group=ash.LOCAL)
    assert model.weight.tolist() == [[0.5, 1, 1.5], [3.5, 4, 4.5]]
    assert optimizer.state[model.weight]["momentum_buffer"].tolist() == [[1, 2, 3]] * 2
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["momentum"]) == (0.5, 0.9)
    loaded = ash.load(fixture)
    assert loaded["rows"].tolist() == [[1, 2], [3, 4], [5, 6]] and loaded["wide"].tolist() == [1, 2]
    assert loaded["tied"] is loaded["model"]["bias"] and loaded["own"] == rank + 10
    assert loaded["values"] == {"step": 7, 3: (float("inf"), b"\1", 2**64, {1})}
    if fixture != FIXTURES[0]:
        assert all(loaded[k].equal(ramp(3, 5)) for k in ("flat", "sections", "boxes", "striped"))
        assert loaded["rng"].equal(ramp(2) + rank)


def save_without_locks(rank, path, rounds):
    """Returns the errors. A lock that holds only on its own host is no lock to the others."""
    errors = []
    with mock.patch.object(fcntl, "flock"):
        for number in range(rounds):
            time.sleep(random.random() / 100)
            try:
                ash.save(uniform(100 * rank + number), path, group=ash.LOCAL)
            except ash.CheckpointError as error:
                errors.append(str(error))
    return errors


def test_saves_that_no_lock_keeps_apart_leave_one_whole_checkpoint(tmp_path):
    for number in range(12):
        path = tmp_path / str(number)
        if number % 2:
            ash.save(uniform(-1), path)
        errors = run_on_shared_job(3, "auto", save_without_locks, path, 1 + number // 4)
        if number % 2 or sum(map(len, errors)) < 3 * (1 + number // 4):
            assert -1 <= value_at(path) < 300
        ash.save(uniform(7), path)
        assert len(os.listdir(path)) == 2
    assert len(os.listdir(tmp_path)) == 12


@pytest.mark.parametrize("is_new", [False, True])
@pytest.mark.parametrize("function", ["write", "fsync", "replace", "listdir", "unlink", "rename"])
def test_a_whole_save_at_any_point_of_another_that_has_no_lock(function, is_new, tmp_path):
    real = getattr(os, function)
    for count in range(1, 6):
        path, calls, winners = tmp_path / str(count), [], []
        if not is_new:
            ash.save(uniform(1), path)

        def interrupted(*args):
            calls.append(args)  # noqa: B023
            if len(calls) == count:  # noqa: B023
                ash.save(uniform(3), path)  # noqa: B023
                winners.append(3)  # noqa: B023
            return real(*args)

        patched = mock.patch.object(os, function, interrupted)
        with mock.patch.object(fcntl, "flock"), patched, suppress(ash.CheckpointError):
            ash.save(uniform(2), path)
            winners.append(2)
        assert value_at(path) in winners


def test_limits_are_checked_before_any_data_is_written(tmp_path):
    limits = [(manifest, "MAX_MANIFEST_BYTES"), (data_files, "MAX_INDEX_BYTES")]
    for module, name in [*limits, (safetensors, "MAX_HEADER_BYTES")]:
        for save in (ash.save, ash.async_save):
            with (
                mock.patch.object(module, name, 30),
                pytest.raises(ValueError, match=r"limit|many"),
            ):
                save(uniform(1), tmp_path / "c")
    assert not os.listdir(tmp_path)


@on_ranks(2, transports=AUTO)
def test_a_file_that_is_cut_while_it_is_mapped_is_an_error(rank, tmp_path):
    """Not SIGBUS. The lease holds the truncation back until the mapping is done with."""
    ash.save(uniform(1, mesh := world_mesh()), tmp_path)
    (file,), real, cutters = tmp_path.glob("*00001.safetensors"), mapped.check_blocks, []

    def cut_and_check(extent, *rest):
        if extent.file == str(file) and rank == 0:
            cutters.append(threading.Thread(target=os.truncate, args=(file, 1000)))
            cutters[-1].start()
            cutters[-1].join(0.2)
        real(extent, *rest)

    target = sliced(torch.zeros(600, 1000), mesh, ash.Shard(1))
    cutting = mock.patch.object(mapped, "check_blocks", cut_and_check)
    with cutting, pytest.raises(ash.CheckpointError, match=f"{file.name} is truncated"):
        ash.load(tmp_path, into={"x": target}, max_buffer_bytes=1 << 20)
    assert rank or cutters
