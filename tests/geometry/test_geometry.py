import copy
import math
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed import tensor as theirs

import anyshard as ash
from anyshard.geometry import strided
from anyshard.geometry.box import Box, boxes_of_range
from anyshard.geometry.layout import Layout, row_major_strides
from anyshard.geometry.mesh import Grid
from anyshard.geometry.partition import partition
from anyshard.geometry.placements import Placement
from tests.support import oracle
from tests.support.jobs import on_ranks

layouts = st.lists(st.tuples(st.integers(1, 4), st.integers(0, 12)), max_size=3).map(
    Layout.from_modes
)
shapes = st.lists(st.integers(1, 5), max_size=4).map(tuple)


def listed(layout):
    return [layout(i) for i in range(layout.size)]


def elements(shape, boxes):
    index = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    return [i for box in boxes for i in np.ravel(index[box.slices]).tolist()]


def test_overlapping_layout_makes_no_mesh():
    assert not Layout((2, 2), (2, 1)).overlaps()
    assert Layout((2, 2), (2, 2)).overlaps()
    with pytest.raises(ValueError, match=r"\(2,2\):\(2,2\) overlaps"):
        ash.Mesh.from_grid(Grid((Layout((2,), (2,)), Layout((2,), (2,)))))


@given(layouts)
def test_layout_algebra_agrees_with_lists(layout):
    assert layout.offsets().tolist() == listed(layout) == listed(layout.coalesce())
    assert layout.overlaps() == (len(set(listed(layout))) < layout.size)
    assert Layout.fit(layout.offsets()) == layout.coalesce()


@given(layouts, layouts)
def test_composition(outer, inner):
    if (composed := outer.compose(inner)) is not None:
        assert listed(composed) == [outer(i) for i in listed(inner)]


def test_composition_and_complement_values():
    assert Layout((2, 4), (1, 2)).compose(Layout((2,), (4,))) == Layout((2,), (1,))
    assert Layout((2, 3), (1, 2)).compose(Layout((3,), (2,))) is None
    assert Layout((2,), (2,)).complement(8) == Layout((2, 2), (4, 1))
    with pytest.raises(ValueError, match="cannot tile"):
        Layout((3,), (1,)).complement(8)


@given(shapes, st.data())
def test_ranges_cuts_and_stripes_keep_every_element(shape, data):
    whole = Box.whole(shape)
    start = data.draw(st.integers(0, whole.numel))
    stop = data.draw(st.integers(start, whole.numel))
    assert elements(shape, boxes_of_range(shape, start, stop)) == list(range(start, stop))
    cuts = list(whole.cut(stop + 1))
    assert elements(shape, cuts) == list(range(whole.numel))
    assert max(box.numel for box in cuts) <= stop + 1
    assert sorted(elements(shape, whole.stripes(start + 1))) == list(range(whole.numel))


@pytest.mark.parametrize("seed", range(30))
def test_mesh_operations_agree_with_numpy(seed):
    rng = random.Random(seed)
    ranks = np.reshape(rng.sample(range(40), 24) if seed % 2 else range(24), (2, 3, 4))
    mesh = ash.Mesh(ranks, names=("a", "b", "c"))
    i, j, k = place = (rng.randrange(2), rng.randrange(3), rng.randrange(4))
    rank = int(ranks[place])
    assert (mesh.coordinate(rank), mesh.rank_at(place), mesh.coordinate(99)) == (place, rank, None)
    assert mesh["b"].tolist() == ranks[0, :, 0].tolist()
    assert mesh.through(rank, ("c", "a")).tolist() == ranks[:, j].T.tolist()
    assert sorted(m.tolist() for m in mesh.slices("c")) == sorted(ranks.reshape(6, 4).tolist())
    flat = mesh.flatten(("a", "c"), "ac")
    merged = ranks.transpose(0, 2, 1).reshape(8, 3)
    assert flat == ash.Mesh(merged, names=("ac", "b"))
    for sizes in ((2, 4), (4, 2), (8, 1)):
        assert flat.unflatten("ac", sizes, ("x", "y")) == ash.Mesh(
            merged.reshape(*sizes, 3), names=("x", "y", "b")
        )
    odd = mesh.flatten(("b", "a")).unflatten("b_a", (2, 3), ("x", "y"))
    assert odd.tolist() == ranks.transpose(1, 0, 2).reshape(2, 3, 4).tolist()
    joined = ash.Mesh.concatenate([mesh.through(rank, "c"), mesh.through(rank, "b")])
    assert joined == ash.Mesh(ranks[i].T, names=("c", "b"))
    assert joined.through(rank, "b").tolist() == ranks[i, :, k].tolist()


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: ash.Mesh([0, 1, 1]), ValueError, "repeats rank 1"),
        (lambda: ash.Mesh([[0, 1], [2]]), ValueError, "equally long"),
        (lambda: ash.Mesh([]), ValueError, "at least one rank"),
        (lambda: ash.Mesh([-1]), ValueError, "rank -1"),
        (lambda: ash.Mesh([0.5]), TypeError, "integer"),
        (lambda: ash.Mesh([[0], [1]], names=("a", "a")), ValueError, "2 different axis names"),
        (lambda: ash.Mesh.from_shape((2, 0)), ValueError, r"\(2, 0\)"),
        (lambda: ash.Mesh([0], names=["dp"])["tp"], KeyError, "no axis 'tp'.*dp"),
        (lambda: ash.Mesh([0, 1]).unflatten(0, (3,)), ValueError, "2 ranks"),
        (lambda: ash.Mesh.concatenate([ash.Mesh([0, 1])] * 2), ValueError, "overlap"),
        (lambda: ash.Partial("mean"), ValueError, "avg"),
        (lambda: ash.Flat([1, 2]), ValueError, "start at 0"),
        (lambda: ash.Flat([0, 2, 1]), ValueError, "never decrease"),
        (lambda: ash.Shard(0, sizes=[3, 5], multiple_of=2), ValueError, "cut a block"),
        (lambda: ash.Shard(0, sizes=[-1]), ValueError, "negative"),
        (lambda: line(ash.Shard(0), ash.Shard(1)), ValueError, "needs 1 placement"),
        (lambda: line("shard"), TypeError, "not 'shard'"),
        (lambda: line(ash.Shard(0, sizes=[1])), ValueError, "lists 1 ranks.*has 2"),
        (lambda: partition(line(ash.Shard(0, sizes=[1, 2])), (4,)), ValueError, "3.*is 4"),
        (lambda: partition(line(ash.Shard(0, sections=[1, 2])), (4,)), ValueError, "3.*is 4"),
        (lambda: partition(line(ash.Flat([0, 5])), (4,)), ValueError, "outside the 4"),
        (lambda: partition(line(ash.Shard(0)), ()), ValueError, r"shape \(\)"),
        (lambda: square(ash.Flat(), ash.Shard(0)), ValueError, "Flat last"),
        (lambda: square(ash.Partial("max"), ash.Partial()), ValueError, "order"),
        (  # fits the first rank's share, but not the last's
            lambda: partition(square(ash.Shard(0), ash.Shard(0, sizes=[1, 2])), (5,)),
            ValueError,
            "length it splits is 2",
        ),
        (lambda: boxes((0, 2), (3, 1)), ValueError, r"gap.*\[2:3\]"),
        (lambda: boxes((0, 3), (2, 2)), ValueError, r"rank 0.*rank 1 overlap in \[2:3\]"),
        (lambda: partition(boxes((0, 2), (2, 2)), (5,)), ValueError, r"gap.*\[4:5\]"),
        (lambda: partition(boxes((0, 2), (2, 2)), (3,)), ValueError, r"\[2:4\] of rank 1.*outside"),
    ],
)
def test_refusals(make, error, text):
    with pytest.raises(error, match=text) as caught:
        make()
    assert isinstance(caught.value, ash.AnyshardError)


def line(*placements):
    return ash.Sharding(ash.Mesh([0, 1]), placements)


def square(*placements):
    return ash.Sharding(ash.Mesh.from_shape((2, 2)), placements)


def boxes(*ranges):
    return ash.Sharding.from_boxes((r, [at], [size]) for r, (at, size) in enumerate(ranges))


def test_a_gap_inside_a_grid_is_named():
    cells = [(0, (i, j), (1, 1)) for i in range(5) for j in range(5) if (i, j) != (3, 2)]
    with pytest.raises(ValueError, match=r"no rank holds \[3:4, 2:3\]"):
        ash.Sharding.from_boxes(cells)


def test_sections_of_the_whole_dim_can_be_split_twice():
    fused = ash.Shard(0, sections=[8, 4, 4])
    pieces = partition(square(fused, fused), (16,)).holding(2).pieces
    assert elements((16,), [piece.box for piece in pieces]) == [4, 5, 10, 14]


@pytest.mark.parametrize("seed", range(10))
def test_partitions_agree_with_a_dense_array(seed):
    rng = random.Random(seed)
    for _ in range(60):
        shape, sharding, _ = oracle.random_move(rng, world=12)
        full = np.arange(np.prod(shape, dtype=int)).reshape(shape)
        for rank in sharding.mesh.ranks:
            holding, parts = (
                partition(sharding, shape).holding(rank),
                oracle.dense_parts(full, sharding, rank),
            )
            assert list(holding.shapes) == [part.shape for part in parts] or not parts
            expected = sorted(i for part in parts for i in np.ravel(part).tolist())
            assert sorted(elements(shape, [piece.box for piece in holding.pieces])) == expected
        for twin in (
            ash.Sharding.from_data(sharding.to_data()),
            pickle.loads(pickle.dumps(sharding)),
            copy.deepcopy(sharding),
        ):
            assert (twin, hash(twin)) == (sharding, hash(sharding))


def test_planning_loads_no_torch():
    script = """
import sys, anyshard as ash
mesh = ash.Mesh.from_shape((4,))
ends = [ash.Sharding(mesh, [ash.Shard(dim)]) for dim in (0, 1)]
assert ash.plan((8, 8), *ends).bytes_moved == 192
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    "base, args",
    [(Placement, ()), (ash.Replicate, ()), (ash.Shard, (0,)), (ash.Flat, ()), (ash.Partial, ())],
)
def test_a_placement_of_an_unknown_subclass_is_refused(base, args):
    class Cyclic(base):
        pass

    mesh = ash.Mesh([0, 1])
    with pytest.raises(ash.AnyshardError, match="Cyclic is an unknown subclass"):
        ash.Sharding(mesh, [Cyclic(*args)])
    with pytest.raises(TypeError, match="Cyclic is an unknown subclass"):
        ash.Sharding(mesh, [ash.Replicate()]).with_placements([Cyclic(*args)])


@on_ranks(2, transports=["auto"])
def test_every_call_refuses_an_unknown_placement(rank):
    mesh, whole = ash.init_device_mesh("cpu", (2,)), torch.ones(4, 4, requires_grad=True)
    x = ash.distribute_tensor(whole, mesh, [ash.Shard(0)])
    calls = [
        lambda p: ash.distribute_tensor(whole, mesh, [p]),
        lambda p: ash.ShardedTensor.from_local(whole, mesh, [p]),
        lambda p: x.redistribute(mesh, [p]),
        lambda p: x.to_local(grad_placements=[p]),
        lambda p: x.full_tensor(grad_placements=[p]),
        lambda p: ash.fully_shard(torch.nn.Linear(4, 4), mesh=mesh, shard_placement_fn=lambda _: p),
    ]
    for base in (ash.Shard, theirs.Shard):
        for call in calls:
            with pytest.raises(ash.AnyshardError, match="Cyclic"):
                call(type("Cyclic", (base,), {"__module__": __name__})(0))
    assert torch.equal(x.full_tensor(), whole)


def pairs_of_elements(copies):
    return sorted(
        tuple(start + int(np.dot(index, steps)) for start, steps in zip(*copy[1:], strict=True))
        for copy in copies
        for index in np.ndindex(*copy.sizes)
    )


@pytest.mark.parametrize("seed", range(20))
def test_merged_copies_pair_the_same_elements(seed):
    rng, copies = random.Random(seed), []
    for _ in range(rng.randint(1, 4)):
        sizes = tuple(rng.choices([1, 2, 3], k=rng.randint(0, 3)))
        strides = [rng.choice([row_major_strides(sizes), (7, 1, 30)[: len(sizes)]]) for _ in "ab"]
        steps = [rng.choice([0, math.prod(sizes), 5, -3]) for _ in "ab"]
        for i in range(rng.randint(1, 6)):
            copies.append(
                strided.Copy(sizes, tuple(50 + i * step for step in steps), tuple(strides))
            )
    merged = strided.merged(copies)
    assert pairs_of_elements(merged) == pairs_of_elements(copies) and len(merged) <= len(copies)
    assert all(step >= 0 for copy in merged for steps in copy.strides for step in steps)
