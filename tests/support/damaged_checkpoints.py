"""Checkpoints of every format version, and ways to damage them."""

import json
import os
import signal
from pathlib import Path
from unittest import mock

import torch

import anyshard as ash
from anyshard.formats import safetensors
from anyshard.formats.data_files import INDEX
from tests.support.tensors import sliced, world_mesh

FIXTURES = [Path(__file__).parents[1] / "fixtures" / f"checkpoint-v{version}" for version in (1, 2)]


FIXTURE = FIXTURES[0]


def uniform(value, mesh=None):
    full = torch.full((600, 1000), float(value))
    return {"x": sliced(full, mesh, ash.Shard(0)) if mesh else full, "value": value}


def value_at(path):
    loaded = ash.load(path, group=ash.LOCAL)
    assert loaded["x"].eq(loaded["value"]).all()
    return loaded["value"]


def save_and_die(rank, path, victim, function, count, after):
    """The victim is killed at its `count`th call of an `os` function, before it or after."""
    state, real, calls = uniform(2, world_mesh()), getattr(os, function), []
    safetensors._WRITE_BYTES = 1 << 18  # so that the file takes several

    def fatal(*args):
        calls.append(args)
        result = None if len(calls) == count and not after else real(*args)
        if len(calls) == count:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    try:
        with mock.patch.object(os, function, fatal if rank == victim else real):
            ash.save(state, path)
    except ash.PeerError as error:
        return error.ranks


def flip(file, position):
    data = bytearray(file.read_bytes())
    data[position] ^= 1
    file.write_bytes(data)


def flip_data(file):
    """Changes the last byte before a data file's index."""
    with open(file, "rb") as stream:
        header = json.loads(stream.read(length := int.from_bytes(stream.read(8), "little")))
    flip(file, 8 + length + header[INDEX]["data_offsets"][0] - 1)
