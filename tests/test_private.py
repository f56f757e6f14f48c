"""The private PyTorch names in `torch_private`, and that there are none elsewhere."""

import re
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import anyshard as ash
from anyshard.runtime import dtensor_private, patches, torch_private
from tests.jobs import on_ranks
from tests.tensors import ramp


def test_no_other_module_reaches_into_torch():
    pattern = re.compile(
        r"(?<![\w\"])(torch|dist|c10d)(\.\w+)*\._(?!_)|from torch\S* import _(?!_)"
    )
    for path in Path(ash.__file__).parent.rglob("*.py"):
        if not path.name.endswith("private.py"):
            assert not pattern.search(path.read_text()), path


@on_ranks(2, transports=["auto"])
def test_each_private_name_does_what_we_rely_on(rank):
    torch_private.foreach_copy([out := torch.zeros(2)], [ramp(2, dtype=torch.int8)])
    assert out.tolist() == [1, 2]
    store = dist.PrefixStore("test-private", torch_private.default_store())

    group = torch_private.registered_group((1, 0), "gloo", None, store, "test-private")
    assert torch_private.is_registered(group) and dist.get_process_group_ranks(group) == [1, 0]
    dist.destroy_process_group(group)
    assert not torch_private.is_registered(group)

    group = torch_private.standalone_group(
        "gloo", out.device, store, rank, 2, timedelta(seconds=30)
    )
    torch_private.all_gather_single(group, out, torch.tensor([float(rank)])).wait()
    torch_private.reduce_scatter_single(group, own := torch.zeros(1), out, dist.ReduceOp.SUM).wait()
    assert (out.tolist(), own.item()) == ([0, 1], 2 * rank)
    torch_private.follow(torch_private.all_reduce_single(group, own, dist.ReduceOp.MAX))
    torch_private.chunk_cat([own, ramp(3)], rows := torch.empty(2, 3))
    assert rows.tolist() == [[2, 1, 2], [0, 3, 0]]
    assert hasattr(group, "_start_coalescing") and hasattr(group, "_end_coalescing")

    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("a", "b"))
    assert dtensor_private.root_mesh(mesh["a"]) is mesh
    outside = dtensor_private.mesh_without_groups("cpu", torch.tensor([1 - rank]), None)
    assert outside.get_coordinate() is None
    assert dtensor_private.strided_shard(0, 2).split_factor == 2
    dtensor = ash.ShardedTensor.from_local(out, mesh["a"], [ash.Shard(0)]).to_dtensor()
    assert dtensor_private.dtensor_local(dtensor).data_ptr() == out.data_ptr()


def test_every_process_wide_change_is_listed():
    changes = re.compile(
        r"atexit\.register|register_at_fork|signal\.signal\(|gc\.disable|add_safe_globals"
        r"|register_optimizer_|os\.environ\[\w+\] = |allow_foreach\(|private.wrap_t"
    )
    root = Path(ash.__file__).parent
    for path in root.rglob("*.py"):
        if path.name != "patches.py" and changes.search(path.read_text()):
            assert f"`{path.relative_to(root)}`" in patches.__doc__
