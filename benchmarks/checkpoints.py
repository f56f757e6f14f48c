"""Checkpoints beside torch.distributed.checkpoint (DCP) and beside the disk's own speed.

Files go to the temporary folder, which TMPDIR sets. The largest run needs 6 GiB there.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist

import anyshard as ash
from benchmarks.harness import MIB, medians, mib, ms, on_ranks, peak_bytes, seconds, show, verdict

ELEMENTS = 64 << 20  # 256 MiB of float32
SIDES = (4096, 2048, 1024)  # of square tensors. DCP is far quicker when malloc can reuse its chunks


def whole(index, side):
    return torch.arange(side * side, dtype=torch.float32).view(side, side).add_(index + 1)


def state(side, dim, times=1, is_blank=False):
    sharding, tensors = ash.Sharding(ash.init_device_mesh("cpu", (2,)), [ash.Shard(dim)]), {}
    for index in range(times * ELEMENTS // side**2):
        full = torch.zeros(side, side) if is_blank else whole(index, side)
        tensors[f"w{index}"] = ash.distribute_tensor(full, sharding, src_data_rank=None)
    return tensors


def as_dtensors(tensors):
    return {key: tensor.to_dtensor() for key, tensor in tensors.items()}


def check(tensors, dim):
    for index, tensor in enumerate(tensors.values()):
        assert torch.equal(
            tensor.to_local(), whole(index, len(tensor)).chunk(2, dim)[dist.get_rank()]
        )
        tensor.to_local().zero_()


def clear(path):
    if dist.get_rank() == 0:
        shutil.rmtree(path, ignore_errors=True)
        os.sync()


def save_times(savers, folder, repeats):
    """Median seconds of each saver, into a new folder. They take turns."""
    times = [[] for _ in savers]
    for _ in range(repeats + 1):
        for number, saver in enumerate(savers):
            clear(path := f"{folder}/{number}")
            times[number].append(seconds(lambda: saver(path)))  # noqa: B023
    return [statistics.median(column[1:]) for column in times]


def write_plainly(tensors, path):
    os.makedirs(path, exist_ok=True)
    with open(f"{path}/{dist.get_rank()}", "wb") as file:
        for tensor in tensors.values():
            file.write(tensor.to_local().numpy())
        file.flush()
        os.fsync(file.fileno())


def beside_dcp(folder, side):
    import torch.distributed.checkpoint as dcp

    rows, columns = state(side, 0), state(side, 1, is_blank=True)
    their_rows, their_columns = as_dtensors(rows), as_dtensors(columns)
    savers = [
        lambda path: ash.save(rows, path),
        lambda path: dcp.save(their_rows, checkpoint_id=path),
        lambda path: write_plainly(rows, path),
    ]
    found = {"save": save_times(savers, folder, 7)}
    cap = 32 * MIB  # measured on the first load, before any buffer is there to be reused
    found["peak"] = peak_bytes(lambda: ash.load(f"{folder}/0", into=columns, max_buffer_bytes=cap))
    check(columns, 1)
    loaders = [
        lambda: ash.load(f"{folder}/0", into=columns),
        lambda: dcp.load(their_columns, checkpoint_id=f"{folder}/1"),
    ]
    for loader in loaders:
        loader()
        check(columns, 1)
    found["load"] = medians(loaders, repeats=7, warmups=0)
    found["same"] = medians(
        [
            lambda: ash.load(f"{folder}/0", into=rows),
            lambda: dcp.load(their_rows, checkpoint_id=f"{folder}/1"),
        ],
        repeats=5,
        warmups=0,
    )
    parts, saves, blocked = [tensor.to_local() for tensor in rows.values()], [], []
    spares = [part.clone() for part in parts]
    for _ in range(6):
        blocked.append(seconds(lambda: saves.append(ash.async_save(rows, f"{folder}/async"))))
        saves.pop().result()
    copies = [
        lambda: [spare.copy_(part) for spare, part in zip(spares, parts, strict=True)],
        lambda: [part.clone() for part in parts],
    ]
    found["async"] = [statistics.median(blocked[1:]), *medians(copies, repeats=5)]
    ash.load(f"{folder}/async", into=columns)
    check(columns, 1)
    return found


def at_two_sizes(folder):
    rows, columns = state(SIDES[0], 0, 10), state(SIDES[0], 1, 10, is_blank=True)
    few = [dict(list(tensors.items())[: len(rows) // 10]) for tensors in (rows, columns)]
    savers = [lambda path: ash.save(few[0], path), lambda path: ash.save(rows, path)]
    saves = save_times(savers, folder, 3)
    loaders = [
        lambda: ash.load(f"{folder}/0", into=few[1]),
        lambda: ash.load(f"{folder}/1", into=columns),
    ]
    loads = medians(loaders, repeats=3, warmups=1)
    check(columns, 1)
    return saves, loads


def command(*arguments):
    """The seconds and the peak resident bytes of a Python process."""
    # A child starts out with its parent's peak, so a small process stands in between.
    parent = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", parent, sys.executable, *arguments])
    return time.perf_counter() - start, 1024 * int(output.split()[-1])


def compare(side):
    with tempfile.TemporaryDirectory() as folder:
        found = on_ranks(2, beside_dcp, folder, side)
    (save, theirs, plain), (blocked, copy, clone) = found["save"], found["async"]
    rows = [
        ["save", ms(save), "DCP", ms(theirs), f"{theirs / save:.2f}x faster"],
        ["save", ms(save), "write and fsync", ms(plain), f"{save / plain:.2f}x the time"],
    ]
    rows[0] += ["1.3x", verdict(theirs / save >= 1.3)]
    rows[1] += ["0.96x", verdict(save / plain <= 0.96)]
    for label, key, target in (("load, rows to columns", "load", 3), ("load as saved", "same", 1)):
        ours, peer = found[key]
        rows.append([label, ms(ours), "DCP", ms(peer), f"{peer / ours:.2f}x faster"])
        rows[-1] += [f"{target}x", verdict(peer / ours >= target)]
    for label, peer in (("clone()", clone), ("copy_() into used memory", copy)):
        rows.append(["async_save blocks", ms(blocked), label, ms(peer)])
        rows[-1] += [f"{blocked / peer:.2f}x the time", "2x", verdict(blocked <= 2 * peer)]
    rows.append(["load's extra memory", mib(found["peak"]), "its cap", "32 MiB", "", ""])
    rows[-1].append(verdict(found["peak"] <= 32 * MIB))
    header = ["", "anyshard", "beside", "", "ratio", "target", ""]
    show(f"256 MiB in tensors of {side}x{side}, 2 ranks, files cached for loads", header, rows)


def scale():
    with tempfile.TemporaryDirectory() as folder:
        saves, loads = on_ranks(2, at_two_sizes, folder)
        _, idle = command("-c", "import torch")
        options = ["--to", "huggingface", "--dtype", "bfloat16", "--json"]
        runs = [
            command("-m", "anyshard", "convert", f"{folder}/{i}", f"{folder}/hf{i}", *options)
            for i in (0, 1)
        ]
        expected = whole(last := 10 * ELEMENTS // SIDES[0] ** 2 - 1, SIDES[0]).bfloat16()
        ash.load(f"{folder}/hf1", into={f"w{last}": (converted := torch.zeros_like(expected))})
        assert torch.equal(converted, expected)
    times = {"save": saves, "load, rows to columns": loads, "convert": [run[0] for run in runs]}
    rows = [
        [label, ms(small), ms(large), f"{large / small:.1f}x", "12x", verdict(large <= 12 * small)]
        for label, (small, large) in times.items()
    ]
    extra = [peak - idle for _, peak in runs]
    rows.append(["convert's memory above `import torch`", *map(mib, extra), "", "1 GiB"])
    rows[-1].append(verdict(extra[1] <= 1024 * MIB))
    show("At ten times the size", ["", "256 MiB", "2,560 MiB", "growth", "target", ""], rows)


def main():
    for side in SIDES:
        compare(side)
    scale()


if __name__ == "__main__":
    main()
