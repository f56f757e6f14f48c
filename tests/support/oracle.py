"""Random shardings, and what they mean, worked out by slicing a dense array."""

import itertools
import math

import numpy as np

import anyshard as ash


def chunk_sizes(length, count, block=1):
    blocks = math.ceil(length / block)
    step = math.ceil(blocks / count) * block
    return [max(0, min(step, length - i * step)) for i in range(count)]


def _part(array, dim, sizes, index):
    return np.take(array, range(sum(sizes[:index]), sum(sizes[: index + 1])), axis=dim)


def dense_parts(full, sharding, rank):
    """The local arrays that `rank` should have of `full`, partial placements aside."""
    place = sharding.mesh.coordinate(rank)
    if not sharding.placements:
        return [full[(*box.slices, ...)] for box in sharding.boxes_by_rank.get(rank, [])]
    if place is None:
        return []
    for axis in sharding.order:
        p, count, index = sharding.placements[axis], sharding.mesh.shape[axis], place[axis]
        if isinstance(p, ash.Flat):
            full = full.reshape(-1)
            sizes = np.diff([*p.offsets, full.size]) if p.offsets else chunk_sizes(full.size, count)
            full = _part(full, 0, list(sizes), index)
            continue
        sections = p.sections or [full.shape[p.dim]]
        shares = [
            _part(
                _part(full, p.dim, sections, i),
                p.dim,
                p.sizes or chunk_sizes(length, count, p.multiple_of),
                index,
            )
            for i, length in enumerate(sections)
        ]
        full = np.concatenate(shares, axis=p.dim)
    return [full]


def dense_terms(full, sharding, rank):
    """As `dense_parts`, but partial axes get different terms that reduce to `full` exactly."""
    place = sharding.mesh.coordinate(rank)
    for axis, p in enumerate(sharding.placements if place else ()):
        if isinstance(p, ash.Partial):
            count, index = sharding.mesh.shape[axis], place[axis]
            lucky = (np.arange(full.size).reshape(full.shape) + axis) % count == index
            noise = np.where(lucky, count - 1, -1)  # adds up to nothing
            full = {
                "sum": np.where(lucky, full, 0) + noise,
                "avg": full + noise,
                "max": np.where(lucky, full, full - 1),
                "min": np.where(lucky, full, full + 1),
            }[p.reduce_op].astype(full.dtype)
    return dense_parts(np.asarray(full), sharding, rank)


def reduce_terms(parts, sharding, rank):
    """What `rank`'s parts stand for, given every rank's. The inverse of `dense_terms`."""
    axes = [a for a, p in enumerate(sharding.placements) if isinstance(p, ash.Partial)]
    if not axes or rank not in sharding.mesh:
        return parts[rank]
    team = sharding.mesh.through(rank, axes)
    stack = np.stack([parts[r][0] for r in team.ranks]).reshape(team.shape + parts[rank][0].shape)
    for axis in axes:
        op = sharding.placements[axis].reduce_op
        stack = getattr(np, op.replace("avg", "mean"))(stack, axis=0)
    return [stack]


def random_shape(rng):
    return tuple(rng.choice([0, 1, 1, 2, 3, 4, 5, 7, 8, 12, 13]) for _ in range(rng.randint(0, 3)))


def random_mesh(rng, world):
    size = rng.choice([world, world, rng.randint(1, world)])
    ranks = list(range(size)) if rng.random() < 0.5 else rng.sample(range(world), size)
    shape = []
    for _ in range(rng.randint(0, 2)):
        shape.append(rng.choice([n for n in range(1, size + 1) if size % n == 0]))
        size //= shape[-1]
    return ash.Mesh(np.reshape(ranks, [*shape, size]))


def _random_split(rng, total, count):
    cuts = [0, *sorted(rng.randint(0, total) for _ in range(count - 1)), total]
    return [stop - start for start, stop in itertools.pairwise(cuts)]


def random_boxes(rng, shape, mesh):
    boxes = [((0,) * len(shape), shape)]
    for _ in range(rng.randint(0, 6) if shape else 0):
        offsets, sizes = boxes.pop(rng.randrange(len(boxes)))
        dim = rng.randrange(len(shape))
        cut = rng.randint(0, sizes[dim])
        for start, length in ((0, cut), (cut, sizes[dim] - cut)):
            at, size = list(offsets), list(sizes)
            at[dim], size[dim] = at[dim] + start, length
            boxes.append((at, size))
    owners = [rng.sample(mesh.ranks, rng.randint(1, min(2, mesh.size()))) for _ in boxes]
    listed = [(rank, *box) for box, ranks in zip(boxes, owners, strict=True) for rank in ranks]
    return ash.Sharding.from_boxes(listed, mesh)


def random_sharding(rng, shape, mesh, partial=True):
    if rng.random() < 0.15:
        return random_boxes(rng, shape, mesh)
    order = rng.sample(range(mesh.ndim), mesh.ndim) if rng.random() < 0.3 else range(mesh.ndim)
    ops = rng.choice([["sum"], ["sum", "avg"], ["max"], ["min"]])
    placements, whole_dims, is_flat = {}, set(range(len(shape))), False
    for axis in order:
        count = mesh.shape[axis]
        kind = rng.choice(["replicate", "shard", "shard", "shard", "flat", "partial"])
        if kind == "partial" and partial:
            placements[axis] = ash.Partial(rng.choice(ops))
        elif kind == "flat":
            stated = not is_flat and len(whole_dims) == len(shape) and rng.random() < 0.5
            sizes = _random_split(rng, math.prod(shape), count)
            placements[axis] = ash.Flat([sum(sizes[:i]) for i in range(count)] if stated else None)
            is_flat = True
        elif kind == "shard" and shape and not is_flat:
            dim = rng.randrange(len(shape))
            options = [{}, {}, {"multiple_of": rng.randint(2, 4)}]
            if dim in whole_dims:
                options.append({"sizes": _random_split(rng, shape[dim], count)})
                options.append({"sections": _random_split(rng, shape[dim], rng.randint(1, 3))})
            placements[axis] = ash.Shard(dim, **rng.choice(options))
            whole_dims.discard(dim)
        else:
            placements[axis] = ash.Replicate()
    return ash.Sharding(mesh, [placements[axis] for axis in range(mesh.ndim)], order=order)


def random_move(rng, world, partial=True):
    """A shape and two shardings, on one mesh half of the time."""
    shape, mesh = random_shape(rng), random_mesh(rng, world)
    other = mesh if rng.random() < 0.5 else random_mesh(rng, world)
    return shape, *(random_sharding(rng, shape, m, partial) for m in (mesh, other))
