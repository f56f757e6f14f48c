import math
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash

import anyshard as ash
from anyshard.state.fingerprint import PRIMES
from tests.support import oracle
from tests.support.jobs import on_ranks
from tests.support.tensors import bits, from_oracle, ramp, scattered, sliced, world_mesh

SIGNED = [torch.float64, torch.float32, torch.bfloat16, torch.complex128, torch.int64, torch.int8]


def by_definition(tensor):
    number = int.from_bytes(bytes(bits(tensor)), "little")
    name = str(tensor.dtype).removeprefix("torch.")
    text = f"{name} {list(tensor.shape)} {[number % prime for prime in PRIMES]}"
    return xxhash.xxh3_128_hexdigest(text.encode())


@pytest.mark.parametrize("dtype", [*SIGNED, torch.float8_e5m2, torch.bool, torch.uint32])
@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (3, 1025), (140_001,), (3, 5, 7)])
def test_it_is_what_the_docs_define(dtype, shape):
    values = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 50).abs().to(dtype)
    expected = by_definition(values)
    assert ash.fingerprint(values) == ash.fingerprint(scattered(values)) == expected


def test_the_largest_digits_stay_exact():
    ones = torch.full((300_000,), -1, dtype=torch.int16)
    assert ash.fingerprint(ones) == by_definition(ones)
    odd = ramp(9, dtype=torch.uint8)[1:]
    assert ash.fingerprint(odd) == by_definition(odd)


def test_the_documented_vectors():
    page = (Path(__file__).parents[2] / "docs/fingerprints.md").read_text()
    vectors = re.findall(r"\| `(torch\..*)` \| `(\w{32})` \|", page)
    assert len(vectors) >= 4
    for expression, expected in vectors:
        assert ash.fingerprint(eval(expression)) == expected


@pytest.mark.parametrize("dtype", SIGNED)
def test_it_tells_near_misses_apart(dtype):
    x = ramp(8, 8, dtype=dtype)
    variants = [
        x,
        -x,
        x.T,
        x.roll(4, 0),
        x.roll(4, 1),
        x.reshape(4, 16),
        x.view(torch.uint8),
        x * 0,
    ]
    for bit in range(8 * dtype.itemsize):
        flipped = x.clone()
        flipped.view(torch.uint8)[3, bit // 8] ^= 1 << bit % 8
        variants.append(flipped)
    assert len(set(map(ash.fingerprint, variants))) == len(variants)


@on_ranks(4)
def test_it_is_the_same_under_every_sharding(rank):
    rng = random.Random(0)
    for _ in range(60):
        shape, sharding, _ = oracle.random_move(rng, 4, partial=False)
        dtype = rng.choice([torch.uint8, torch.bfloat16, torch.float64])
        full = (np.arange(math.prod(shape)) % 251).reshape(shape)
        x = from_oracle(full, sharding, dtype, strided=rng.random() < 0.5)
        expected = by_definition(torch.tensor(full, dtype=dtype))
        assert ash.fingerprint({"x": x}, group=world_mesh()) == {"x": expected}
        if rank in sharding.mesh:
            assert ash.fingerprint(x) == expected
        else:
            with pytest.raises(ValueError, match="outside the mesh"):
                ash.fingerprint(x)


@on_ranks(4, transports=["auto"])
def test_a_failure_on_one_mesh_reaches_the_ranks_of_the_next(rank):
    mesh = world_mesh((2, 2), ("dp", "tp"))
    state = {"a": sliced(ramp(2) * (rank == 1), mesh["tp"], ash.Replicate())}
    with pytest.raises(ash.MismatchError, match="replicas differ"):
        ash.fingerprint(state | {"b": sliced(ramp(4), mesh.flatten(), ash.Shard(0))})


@on_ranks(2)
def test_state_dicts_partial_values_and_replicas_that_differ(rank):
    mesh = world_mesh()
    state = {"a": {"b": sliced(ramp(4), mesh, ash.Shard(0))}, f"own{rank}": ramp(2), "step": 1}
    assert ash.fingerprint(state) == {
        "a.b": by_definition(ramp(4)),
        f"own{rank}": by_definition(ramp(2)),
    }
    with pytest.raises(ash.MismatchError, match=r"'w' at \[0:4\] - rank 0 against rank 1"):
        ash.fingerprint({"w": sliced(ramp(4) + rank, mesh, ash.Replicate())})
    with pytest.raises(ValueError, match="partial values"):
        ash.fingerprint(sliced(ramp(4), mesh, ash.Partial()))
