"""Feeds the readers damaged manifests, indexes, safetensors headers and pickles.

`python -m tests.support.fuzz SEED COUNT` is a longer run than the tests'. Each input must load or
raise one of our errors, within the caps on time and memory. Damage is signed anew, to get past the
checksums.
"""

import argparse
import contextlib
import io
import json
import logging
import pickle
import pickletools
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import warnings
import zipfile
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
import xxhash
from safetensors.torch import save_file

import anyshard as ash
from anyshard.formats import data_files, files
from anyshard.formats.detect import open_checkpoint
from tests.support.tensors import ramp

SECONDS, EXTRA_BYTES = 5, 2 << 30
FIXTURES = Path(__file__).parents[1] / "fixtures"
FOREIGN = FIXTURES / "foreign"  # which `tests/foreign/deepspeed_runs.py` and torch.save wrote
ODD = [0, 1, 2, 3, -1, 64, 2**20, 2**31, 2**56, 2**64, 1.5, None, True, "", "a", "../a", "float32"]
ODD += [[], [0], [[]], [2**40] * 2, [1] * 70, {}, {"dict": [[[], 1]]}, {"per_rank": 2**40}, "Shard"]
ODD += [{"per_rank": "a"}, {"torch.device": 1}, {"torch.dtype": "a"}, {"deque": [[], -1]}, "F4"]
OPCODES = [bytes([code]) for code in b"().012NR]abdelstu}\x85\x86\x87\x81\x8f\x90\x91\x94Q"]
OPCODES += [b"h\x00", b"h\x01", b"h\x05", b"K\xff", b"J\xff\xff\xff\x7f", b"cbuiltins\nset\n"]


def changed_json(rng, value):
    """`value` with one thing within it replaced, dropped or repeated."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.08:
        return rng.choice(ODD)
    value = value.copy()
    place = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if (dice := rng.random()) < 0.05:
        del value[place]
    elif dice < 0.1 and isinstance(value, list):
        value.append(value[place])
    else:
        value[place] = changed_json(rng, value[place])
    return value


def changed_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        new = rng.choice([rng.randbytes(1), rng.choice(OPCODES), data[other : other + 9], b""])
        data[at : at + rng.choice([0, 1, 1, len(new), 4])] = new
    return bytes(data)


def changed_pickle(rng, data):
    """Either any damage, or a sound pickle in which one number or name is another."""
    if rng.random() < 0.5:
        return changed_bytes(rng, data)
    codes = list(pickletools.genops(data))
    atoms = [
        n
        for n, (code, *_) in enumerate(codes)
        if re.search("INT|LONG1|UNICODE|GET|NONE", code.name)
    ]
    number, other = rng.choice(atoms), rng.choice(atoms)
    new = data[codes[other][2] : codes[other + 1][2]]
    if rng.random() < 0.6:
        new = pickletools.optimize(pickle.dumps(rng.choice(ODD), 2))[2:-1]
    return data[: codes[number][2]] + new + data[codes[number + 1][2] :]


def damage_manifest(rng, folder):
    envelope = json.loads((file := folder / "anyshard.json").read_text())
    envelope["content"] = changed_json(rng, envelope["content"])
    text = json.dumps(envelope["content"], separators=(",", ":"))
    file.write_text(json.dumps({**envelope, "checksum": xxhash.xxh3_64_hexdigest(text.encode())}))


def damage_header(rng, folder):
    data = (file := folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    text = json.dumps(changed_json(rng, json.loads(data[8:end]))).encode()
    text = changed_bytes(rng, text) if rng.random() < 0.2 else text
    file.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


def damage_zip(rng, folder):
    file = rng.choice(sorted([*folder.glob("*.bin"), *folder.glob("*.pt")]))
    source = zipfile.ZipFile(io.BytesIO(file.read_bytes()))
    with zipfile.ZipFile(file, "w") as target:
        for name in source.namelist():
            data = source.read(name)
            target.writestr(name, changed_pickle(rng, data) if name.endswith(".pkl") else data)


def damage_any_file(rng, folder):
    file = rng.choice(sorted(folder.iterdir()))
    file.write_bytes(changed_bytes(rng, file.read_bytes()))


def damage_pages(rng, folder):
    real = data_files.Index._page

    def page(index, number):
        data = bytes(real(index, number))
        return memoryview(changed_bytes(rng, data) if rng.random() < 0.4 else data)

    return mock.patch.object(data_files.Index, "_page", page)


def seeds(root):
    """Pairs of a sound checkpoint and a way to damage it."""
    tensors = {"a": ramp(2, 3), "b": ramp(2, dtype=torch.int8)}
    model = torch.nn.BatchNorm1d(2).state_dict()
    state = {**tensors, "model": model, "more": [(1, b"x"), {2}, torch.Size([1]), Counter("a")]}
    for name in ("zip", "legacy", "safetensors"):
        (root / name).mkdir()
    torch.save(state, root / "zip/pytorch_model.bin")
    torch.save(state, root / "legacy/pytorch_model.bin", _use_new_zipfile_serialization=False)
    places = {"DCP_SHARDING_INFO": '{"a": {"saved_offsets": [0, 0]}}'}
    save_file(tensors, root / "safetensors/model.safetensors", places)
    dcp.save(state, checkpoint_id=root / "dcp", no_dist=True)
    dcp.save({"a": ramp(2, 3)}, checkpoint_id=root / "megatron", no_dist=True)
    (root / "megatron/metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    arguments = argparse.Namespace(seed=np.int64(3), state=np.ones((2, 3), "f4"))
    torch.save({"args": arguments}, root / "megatron/common.pt")
    return [
        *((folder, damage_zip) for folder in (*sorted(FOREIGN.iterdir()), root / "megatron")),
        *((FIXTURES / f"checkpoint-v{version}", damage_manifest) for version in (1, 2, 2)),
        (FIXTURES / "checkpoint-v2", damage_pages),
        (root / "safetensors", damage_header),
        (root / "zip", damage_zip),
        *((root / name, damage_any_file) for name in ("zip", "legacy", "dcp")),
    ]


class OutOfTime(BaseException):
    pass


@contextlib.contextmanager
def capped():
    """For a process of its own. It counts CPU time, so a busy machine makes no difference."""

    def ring(*_):
        raise OutOfTime

    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + EXTRA_BYTES, resource.RLIM_INFINITY))
    signal.signal(signal.SIGPROF, ring)
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def outcome(place):
    with capped():
        try:
            files.verify(open_checkpoint(place), int)
            ash.load(place, group=ash.LOCAL)
        except ash.AnyshardError as error:
            assert "MemoryError" not in str(error)
            return "refused"
    return "loaded"


def fuzz(rank, seed, count):
    """Returns how often each outcome came."""
    logging.disable(), warnings.simplefilter("ignore")
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as root:
        pairs, folder = seeds(Path(root)), Path(root, "input")
        for number in range(count):
            rng = random.Random(f"{seed} {number}")
            source, damage = pairs[number % len(pairs)]
            shutil.rmtree(folder, ignore_errors=True)
            with damage(rng, shutil.copytree(source, folder)) or contextlib.nullcontext():
                try:
                    outcomes[outcome(folder)] += 1
                except BaseException as error:
                    error.add_note(f"at input {number} of seed {seed}: {damage.__name__}")
                    raise
    return outcomes


def bombs():
    """Small pickles that would take for ever, overflow the stack, or fill the memory."""
    doubled = b")" + b"2\x86" * 60
    blob = pickle.dumps(b"x" * 100_000, 4).partition(b"B")[2][:100_004]
    return [
        b"}" + doubled + b"Ns.",
        b"\x8f(" + doubled + b"\x90.",
        b"cbuiltins\nset\n]" + doubled + b"a\x85R.",
        b"})" + b"\x85" * 1_000_000 + b"Ns.",
        b"]" * 100_000 + b"a" * 99_999 + b".",
        b"](B" + blob + b"\x94" + b"h\x00" * 100_000 + b"e.",
        b"cbuiltins\nbytearray\n\x94B" + blob + b"\x85\x94(" + b"h\x00h\x01R" * 100_000 + b"l.",
        b"]\x94h\x00a.",
        b"}(" + b"".join(b"L%dL\nN" % (n * (2**61 - 1)) for n in range(100_000)) + b"u.",
    ]


if __name__ == "__main__":
    print(fuzz(0, int(sys.argv[1]), int(sys.argv[2])))
