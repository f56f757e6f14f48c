"""All-gather extensions, with a small one of our own. `tests/frameworks` has torchao's."""

import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_map_only

import anyshard as ash
from anyshard.fsdp.unit_moves import UnitMover
from tests.support.jobs import DEVICE, in_both_modes
from tests.support.training import Net, batch, pair, shard, squared, train

AUTO = ["auto"]
KEEPS_CLASS = {"detach", "clone", "split", "slice", "new_zeros", "empty_like", "_to_copy", "copy_"}


class SignAndSize(torch.Tensor):
    """Sends a weight as two pieces, and joins them in new memory. It also runs a collective."""

    joined = []  # noqa: RUF012

    def __new__(cls, values):
        return torch.Tensor._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=values.device
        )

    def __init__(self, values):
        self.values = values

    def __tensor_flatten__(self):
        return ["values"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return SignAndSize(inner["values"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda each: each.values, (args, kwargs or {}))
        result = func(*args, **kwargs)
        is_kept = func.overloadpacket.__name__ in KEEPS_CLASS
        return tree_map_only(torch.Tensor, cls, result) if is_kept else result

    def fsdp_pre_all_gather(self, mesh, size, strides, module, policy):
        dist.all_reduce(count := torch.ones(1, device=self.device), group=mesh.get_group())
        return (self.values < 0, self.values.abs()), (count, mesh.size())

    def fsdp_post_all_gather(self, pieces, metadata, dtype, *, out=None):
        (is_negative, size), (count, ranks) = pieces, metadata
        whole = torch.where(is_negative, -size, size).mul_(count / ranks).to(dtype)
        self.joined.append(weakref.ref(whole.untyped_storage()))
        return whole, [whole]


def extended(model, **options):
    for module in (*(block.up for block in model.blocks), model.last):
        module.weight = nn.Parameter(SignAndSize(module.weight.detach()))
    shard(model, **options)


def columns(parameter):
    return ash.Shard(parameter.ndim - 1)


@pytest.mark.parametrize("case", ["rows", "columns", "hybrid", "neighbours"])
@in_both_modes(4, transports=("auto", "collectives"))
def test_it_trains_with_uneven_shards_and_paths(rank, case):
    options = {
        "rows": {},
        "columns": {"shard_placement_fn": columns},
        "hybrid": {"mesh": ash.init_device_mesh(DEVICE, (2, 2))},
        "neighbours": {"reshard_after_forward": 2},
    }
    model, reference = pair(sharder=extended, **options[case])
    train(model, reference)
    train(model, reference, lambda m, rank, step: m(batch(rank), path=[rank % 3]).sum(), steps=2)


@in_both_modes(2, transports=AUTO)
def test_what_an_extension_makes_is_freed_after_the_forward(rank):
    model, _ = pair(sharder=extended)
    SignAndSize.joined.clear()
    with mock.patch.object(UnitMover, "gather", autospec=True, side_effect=UnitMover.gather) as spy:
        loss = squared(model, rank, 0)
    assert spy.call_count == 4  # one for each unit, with its ordinary parameters
    assert [storage() is not None for storage in SignAndSize.joined] == [True, False, False, False]
    loss.backward()
    assert not any(storage() for storage in SignAndSize.joined)


@in_both_modes(2, transports=AUTO)
def test_checkpoints_have_the_values_and_the_meta_device_keeps_the_class(rank, tmp_path):
    model, reference = pair(sharder=extended)
    train(model, reference, steps=1)
    ash.save(model, tmp_path)
    for fill in (
        lambda new: ash.load(tmp_path, new),
        lambda new: ash.transfer(model, ash.materialize(new)),
    ):
        with torch.device("meta"):
            new = Net()
        extended(new)
        fill(new)
        assert type(new.last.weight._local_tensor) is SignAndSize
        torch.testing.assert_close(new(batch(rank)), reference(batch(rank)))


@in_both_modes(2, transports=AUTO)
def test_misuse_is_refused_on_every_rank(rank):
    model, reference = pair(sharder=extended)
    block = model.blocks[0]
    block.unshard()
    block.up.weight.data.zero_()
    with pytest.raises(ValueError, match=r"'up\.weight' .* its all-gather extension"):
        block.reshard()
    train(model, reference, steps=1)

    def ragged(self, *_):
        return (self.values.flatten(),), None

    with (
        mock.patch.object(SignAndSize, "fsdp_pre_all_gather", ragged),
        pytest.raises(ValueError, match=r"'last\.weight' .* cannot be joined.* on rank 1"),
    ):
        squared(model, rank, 0)
    train(model, reference, steps=1)
