"""Checkpoints in S3, beside torch.distributed.checkpoint (DCP) with s3fs.

The server is SeaweedFS on loopback, and shares the cores with the ranks.
"""

import ctypes
import itertools
import os
import time

import anyshard as ash
from benchmarks.checkpoints import as_dtensors, check, state
from benchmarks.harness import MIB, medians, mib, ms, on_ranks, peak_bytes, show, verdict
from tests.support import s3

SIDE, CAP = 2048, 64 * MIB


def cpu_seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def beside_dcp():
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

    rows, columns = state(SIDE, 0), state(SIDE, 1, is_blank=True)
    their_rows, their_columns = as_dtensors(rows), as_dtensors(columns)
    options = {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]}
    ash.save({}, "s3://tests/start")  # the client's threads
    trim = ctypes.CDLL(None).malloc_trim  # or freed memory would be used again, unseen
    trim(0)
    found = {"save's": peak_bytes(lambda: ash.save(rows, "s3://tests/ours", max_buffer_bytes=CAP))}
    trim(0)
    found["load's"] = peak_bytes(lambda: ash.load("s3://tests/ours", columns, max_buffer_bytes=CAP))
    check(columns, 1)
    numbers = itertools.count()

    def save_theirs(threads, path=None):
        path = path or f"s3://tests/{next(numbers)}"
        writer = FsspecWriter(path, thread_count=threads, sync_files=False, **options)
        dcp.save(their_rows, storage_writer=writer)

    def load_theirs(into, **more):
        dcp.load(into, storage_reader=FsspecReader("s3://tests/theirs", **options, **more))

    savers = [lambda: ash.save(rows, f"s3://tests/{next(numbers)}")]
    savers += [lambda: save_theirs(1), lambda: save_theirs(4)]
    ours, *theirs = medians(savers, repeats=5, warmups=1)
    found["save"] = ours, min(theirs)
    found["a rank's CPU time in a save"] = [cpu_seconds(saver) for saver in savers[:2]]
    save_theirs(1, "s3://tests/theirs")
    for label, dim, into, their_into in (
        ("load, rows to columns", 1, columns, their_columns),
        ("load as saved", 0, rows, their_rows),
    ):
        loaders = [
            lambda: ash.load("s3://tests/ours", into),  # noqa: B023
            lambda: load_theirs(their_into),  # noqa: B023
            lambda: load_theirs(their_into, default_block_size=8 * MIB),  # noqa: B023
        ]
        for tensor in into.values():
            tensor.to_local().zero_()
        for loader in loaders:
            loader()
            check(into, dim)
        ours, *theirs = medians(loaders, repeats=5, warmups=0)
        found[label] = ours, min(theirs)
    return found


def main():
    s3.stay_on_loopback()
    with s3.Server() as server:
        found = on_ranks(2, beside_dcp, **server.env)
    rows = []
    for label in ("save", "load, rows to columns", "load as saved"):
        ours, peer = found[label]
        rows.append([label, ms(ours), ms(peer), f"{peer / ours:.2f}x", "1.5x"])
        rows[-1].append(verdict(peer / ours >= 1.5))
    ours, peer = found[label := "a rank's CPU time in a save"]
    rows.append([label, ms(ours), ms(peer), f"{peer / ours:.2f}x", "", ""])
    for label in ("save's", "load's"):
        rows.append([f"{label} extra memory", mib(found[label]), "", "", mib(CAP)])
        rows[-1].append(verdict(found[label] <= CAP))
    header = ["", "anyshard", "DCP, at its best setting", "ratio", "target", ""]
    show(f"256 MiB in tensors of {SIDE}x{SIDE}, 2 ranks, S3 on loopback", header, rows)


if __name__ == "__main__":
    main()
