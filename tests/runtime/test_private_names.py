"""The private PyTorch names in `runtime/*_private.py`, and that there are none elsewhere."""

import importlib
import re
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import anyshard as ash
from anyshard.private_names import MissingName
from anyshard.runtime import (
    c10d_private,
    dtensor_private,
    module_private,
    operator_private,
)
from tests.support.jobs import on_ranks
from tests.support.tensors import ramp


def test_no_other_module_reaches_into_torch():
    pattern = re.compile(
        r"(?<![\w\"])(torch|dist|c10d)(\.\w+)*\._(?!_)|from torch\S* import _(?!_)"
    )
    for path in Path(ash.__file__).parent.rglob("*.py"):
        if not path.name.endswith("private.py"):
            assert not pattern.search(path.read_text()), path


@on_ranks(2, transports=["auto"])
def test_each_private_name_does_what_we_rely_on(rank):
    operator_private.foreach_copy([out := torch.zeros(2)], [ramp(2, dtype=torch.int8)])
    assert out.tolist() == [1, 2]
    store = dist.PrefixStore("test-private", c10d_private.default_store())

    group = c10d_private.registered_group((1, 0), "gloo", None, store, "test-private")
    assert c10d_private.is_registered(group) and dist.get_process_group_ranks(group) == [1, 0]
    dist.destroy_process_group(group)
    assert not c10d_private.is_registered(group)

    group = c10d_private.standalone_group("gloo", out.device, store, rank, 2, timedelta(seconds=30))
    c10d_private.all_gather_single(group, out, torch.tensor([float(rank)])).wait()
    c10d_private.reduce_scatter_single(group, own := torch.zeros(1), out, dist.ReduceOp.SUM).wait()
    assert (out.tolist(), own.item()) == ([0, 1], 2 * rank)
    c10d_private.follow(c10d_private.all_reduce_single(group, own, dist.ReduceOp.MAX))
    operator_private.chunk_cat([own, ramp(3)], rows := torch.empty(2, 3))
    assert rows.tolist() == [[2, 1, 2], [0, 3, 0]]
    assert hasattr(group, "_start_coalescing") and hasattr(group, "_end_coalescing")

    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("a", "b"))
    assert dtensor_private.root_mesh(mesh["a"]) is mesh
    outside = dtensor_private.mesh_without_groups("cpu", torch.tensor([1 - rank]), None)
    assert outside.get_coordinate() is None
    assert dtensor_private.strided_shard(0, 2).split_factor == 2
    dtensor = ash.ShardedTensor.from_local(out, mesh["a"], [ash.Shard(0)]).to_dtensor()
    assert dtensor_private.dtensor_local(dtensor).data_ptr() == out.data_ptr()


def without(names, then):
    """Runs a program in a PyTorch that has lost some private names, as a new release might."""
    removal = "".join(f"import {module}; del {module}.{name}\n" for module, name in names)
    subprocess.run([sys.executable, "-c", f"import torch, pytest\n{removal}{then}"], check=True)


USES_OTHER_FEATURES = """
import tempfile, anyshard as ash
ash.save({"x": torch.ones(2)}, path := tempfile.mkdtemp())
ash.transfer(ash.load(path)["x"], into=(out := torch.zeros(2)))
assert out.tolist() == [1, 1] and ash.rpc.init_rpc
from torch.distributed.checkpoint import state_dict as api
model = ash.fully_shard(torch.nn.Linear(2, 2))
assert api.get_model_state_dict(model)
release = str(torch.__version__).partition("+")[0]
with pytest.raises(ash.AnyshardError, match=f"_saved_tensors_hooks_is_enabled.*PyTorch {release}"):
    model(out)
with pytest.raises(ash.AnyshardError, match=f"_gather_state_dict.*PyTorch {release}"):
    api.get_model_state_dict(model, options=api.StateDictOptions(full_state_dict=True))
"""


def test_a_name_that_has_gone_stops_only_the_feature_that_uses_it():
    names = [
        ("torch", "_C._autograd._saved_tensors_hooks_is_enabled"),
        ("torch.distributed.checkpoint.state_dict", "_gather_state_dict"),
    ]
    without(names, USES_OTHER_FEATURES)


def test_this_release_has_every_name_that_we_bind():
    for path in Path(ash.__file__).parent.glob("runtime/*_private.py"):
        module = importlib.import_module(f"anyshard.runtime.{path.stem}")
        assert not [name for name, value in vars(module).items() if type(value) is MissingName]


def test_a_class_whose_name_begins_with_fsdp_is_not_taken_for_a_sharded_one():
    class FSDPReadyNet(torch.nn.Linear):
        pass

    assert type(module_private.bare_copy(FSDPReadyNet(2, 2))) is FSDPReadyNet
