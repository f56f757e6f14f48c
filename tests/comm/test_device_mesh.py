import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed import device_mesh as theirs
from torch.distributed import tensor as dt

import anyshard as ash
from tests.support.jobs import Job, on_ranks
from tests.support.tensors import ramp, sliced, world_mesh

NAMES = ("dp", "tp")


def members(group):
    """The group's ranks, as a collective on it finds them."""
    found = [None] * group.size()
    dist.all_gather_object(found, dist.get_rank(), group=group)
    return found


@on_ranks(4, transports=["auto"])
def test_methods_agree_with_pytorch(rank):
    ours, peer = (m.init_device_mesh("cpu", (2, 2), mesh_dim_names=NAMES) for m in (ash, theirs))
    for a, b in [
        (ours, peer),
        *((ours[n], peer[n]) for n in NAMES),
        (ours._flatten("all"), peer._flatten("all")),
    ]:
        for name in ("shape", "ndim", "device_type", "mesh_dim_names"):
            assert getattr(a, name) == getattr(b, name)
        assert torch.equal(a.mesh, b.mesh) and (a.size(), a.get_rank()) == (b.size(), rank)
        assert list(a.get_coordinate()) == list(b.get_coordinate())
        for axis in a.mesh_dim_names:
            assert a.get_local_rank(axis) == b.get_local_rank(axis)
            assert members(a.get_group(axis)) == members(b.get_group(axis))
        assert ash.DeviceMesh.from_torch(b) == a
    assert ours["all"].tolist() == members(ours.get_group("all")) == [0, 1, 2, 3]
    assert ash.DeviceMesh._concatenate([peer["dp"], peer["tp"]]) == ours
    assert ours["all"]._unflatten(0, (2, 2), NAMES) == ours
    assert ash.DeviceMesh.from_group(peer.get_group("tp"), "cpu").tolist() == ours["tp"].tolist()
    with pytest.raises(ValueError, match="mesh_dim"):
        ours.get_group()


@on_ranks(4, transports=["auto"])
def test_groups_are_real_made_once_and_in_the_meshs_order(rank):
    if rank in (1, 3):  # so these ranks have made more groups than the others
        pair = ash.DeviceMesh("cpu", [3, 1])
        dist.broadcast(value := torch.tensor(rank), src=3, group=pair.get_group())
        assert value == 3 and members(pair.get_group()) == [3, 1]
    mesh = ash.DeviceMesh("cpu", [[3, 1], [0, 2]], mesh_dim_names=NAMES)
    assert members(mesh.get_group("dp")) == ([3, 0] if rank in (0, 3) else [1, 2])
    assert mesh["tp"].get_group() is mesh.get_group("tp")
    assert rank not in (1, 3) or mesh.get_group("tp") is pair.get_group()
    assert members(mesh.flatten(("tp", "dp"), "all").get_group()) == [3, 0, 1, 2]
    assert ash.DeviceMesh.concatenate([mesh["dp"], mesh["tp"]]) == mesh
    # PyTorch's own operators are right on it, because group ranks are coordinates.
    for torch_mesh in (mesh.to_torch(), mesh["tp"].to_torch(), mesh.flatten().to_torch()):
        placements = [dt.Shard(0)] * torch_mesh.ndim
        d = dt.distribute_tensor(ramp(8), torch_mesh, placements, src_data_rank=None)
        assert torch.equal(d.full_tensor(), ramp(8))
    assert ash.DeviceMesh.from_torch(mesh.to_torch()) == mesh


@on_ranks(3, transports=["auto"])
def test_a_rank_outside_the_mesh(rank):
    mesh = ash.DeviceMesh("cpu", [2, 0])
    assert mesh.get_coordinate() == [(1,), None, (0,)][rank]
    assert mesh.to_torch().mesh.tolist() == [2, 0]
    if rank == 1:
        with pytest.raises(ValueError, match="rank 1 is not in"):
            mesh.get_group()
    with pytest.raises(ValueError, match=r"3 rank\(s\), so it has no rank 3"):
        ash.init_device_mesh("cpu", (2, 2))
    with pytest.raises(ValueError, match="'tpu' is not available"):
        ash.init_device_mesh("tpu", (3,))


@on_ranks(2, transports=["auto"])
def test_a_mesh_made_on_the_meta_device_works(rank):
    with torch.device("meta"):
        mesh = ash.DeviceMesh("cpu", [[1], [0]], mesh_dim_names=NAMES)
        line = ash.init_device_mesh("cpu", (2,))
        assert mesh.mesh.is_cpu and mesh.to_torch().mesh.is_cpu
    assert members(mesh.get_group("dp")) == [1, 0]
    assert torch.equal(sliced(ramp(3), line, ash.Shard(0)).full_tensor(), ramp(3))


def overrides(rank):
    from torch.testing._internal.distributed import fake_pg  # noqa: F401 (registers the backend)

    mesh = ash.init_device_mesh(
        "cpu", (2, 1), mesh_dim_names=NAMES, backend_override={"dp": "fake"}
    )
    assert [dist.get_backend(group) for group in mesh.get_all_groups()] == ["fake", "gloo"]
    assert dist.get_backend(mesh["dp"].get_group()) == "fake"
    assert dist.get_backend(world_mesh().get_group()) == "gloo"


def test_backend_overrides():
    with Job(2) as job:
        job.run(overrides)


def huge_fake_world(_):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=8200, world_size=131072)
    mesh = ash.init_device_mesh("cpu", (16, 1024, 8), mesh_dim_names=("pp", *NAMES))
    assert dist.get_process_group_ranks(mesh.get_group("tp")) == list(range(8200, 8208))
    return mesh.get_coordinate(), len(dist.distributed_c10d._world.pg_map)


def test_a_rank_makes_only_its_own_groups():
    with Job(1, backend=None) as job:
        ((coordinate, groups),) = job.run(huge_fake_world)
    assert (coordinate, groups) == ((1, 1, 0), 4)


def restart(rank, path):
    for attempt in range(2):
        store = dist.PrefixStore("job", dist.FileStore(path, -1))
        dist.init_process_group(
            "gloo", store=dist.PrefixStore(str(attempt), store), rank=rank, world_size=2
        )
        mesh = ash.DeviceMesh("cpu", [1, 0])
        assert torch.equal(sliced(ramp(3), mesh, ash.Shard(0)).full_tensor(), ramp(3))
        assert members(mesh.get_group()) == [1, 0]
        dist.destroy_process_group()


def test_the_process_group_can_be_made_anew(tmp_path):
    with Job(2, backend=None) as job:
        job.run(restart, str(tmp_path / "store"))


def test_a_plain_script_is_a_world_of_one():
    script = """
import torch, anyshard as ash
ash.transfer(torch.ones(2), into=(out := torch.zeros(2)))
mesh = ash.init_device_mesh(None, (1, 1), mesh_dim_names=("a", "b"))
x = ash.distribute_tensor(out, mesh, [ash.Shard(0), ash.Replicate()])
assert x.full_tensor().tolist() == [1, 1] and mesh.get_group("b").size() == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True)
