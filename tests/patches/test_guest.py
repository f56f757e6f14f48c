"""anyshard leaves PyTorch's classes, the signals and the import hooks as it found them."""

import gc
import importlib
import multiprocessing
import pkgutil
import re
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict
from torch.distributed.checkpoint import state_dict as pytorchs_state_dicts
from torch.distributed.tensor import DTensor

import anyshard as ash
from anyshard import patches
from anyshard.errors import UnsupportedError
from anyshard.patches.kinds import InPlaceWrapper, Wrappers
from tests.support.jobs import Job
from tests.support.training import Net, pair, shard, squared, train


def process_state():
    """What a guest must never change, each by identity."""
    holders = [
        *(torch.Tensor, nn.Parameter, nn.Module, DTensor, torch.optim.Optimizer),
        torch._library.simple_registry.GenericTorchDispatchRuleHolder,
        torch._C._autograd,
        signal,
    ]
    state = {(holder, name): value for holder in holders for name, value in vars(holder).items()}
    state.update({("finder", index): finder for index, finder in enumerate(sys.meta_path)})
    state.update({number: signal.getsignal(number) for number in signal.valid_signals()})
    # `copyreg` caches this name on any class whose instance is copied.
    return {key: value for key, value in state.items() if "__slotnames__" not in str(key)}


def changes_since(before):
    now = process_state()
    return [key for key in {*before, *now} if before.get(key) is not now.get(key)]


def installed():
    return {
        name for name, patch in vars(patches).items() if getattr(patch, "is_installed", 0) is True
    }


def warm_up_pytorch():
    """Dynamo sets attributes of its own on `nn.Module`, when it first compiles."""
    torch.compile(nn.Linear(1, 1), backend="eager")(torch.ones(1))
    torch.optim.SGD(nn.Linear(1, 1).parameters())


OF_OTHER_PACKAGES = (
    *(patches.VLLM_ENGINE, patches.TRL_GENERATION),
    *(patches.SGLANG_UPDATES, patches.SGLANG_FORMS),
)


def import_everything(rank):
    warm_up_pytorch()
    before = process_state()
    for module in pkgutil.walk_packages(ash.__path__, "anyshard."):
        if not module.name.startswith(("anyshard.__main__", "anyshard.integrations.vllm.")):
            importlib.import_module(module.name)
    assert not changes_since(before) and not installed()
    assert all(getattr(ash, name) for name in ash.__all__)
    assert installed() == {"SAFE_GLOBAL"}  # which the name `ShardedTensor` stands for


def test_importing_changes_nothing():
    with Job(1, backend=None, is_fresh=True) as job:
        job.run(import_everything)


def use_every_entry_point(rank, folder, address):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    warm_up_pytorch()
    before, size = process_state(), dist.get_world_size()
    allowed = [signal.SIGINT] if size > 1 else []

    def check(*expected):
        assert changes_since(before) == allowed
        assert installed() - {"AFTER_FORK", "AT_EXIT", "CTRL_C"} == set(expected)

    ash.init_device_mesh("cpu", (size,))
    ash.save({"x": torch.ones(2)}, f"{folder}/plain")
    ash.transfer(ash.load(f"{folder}/plain")["x"], into=torch.zeros(2))
    with ash.CheckpointManager(f"{folder}/run") as run:
        run.save(1, {"x": torch.ones(2)})
    with ash.Publisher("tcp://127.0.0.1:0") as publisher, ash.Subscriber(publisher.address) as sub:
        publisher.publish(nn.Linear(2, 2, bias=False).requires_grad_(False).apply(_fill))
        target = nn.Linear(2, 2, bias=False)
        sub.pull(target, loader=lambda weights: _load(target, weights, before, allowed))
        assert type(target) is nn.Linear and target.weight.tolist() == [[1, 1]] * 2
    ash.rpc.init_rpc(
        f"w{rank}",
        rank=rank,
        world_size=size,
        rpc_backend_options=ash.rpc.Options(init_method=address),
    )
    with ash.rpc.autograd.context() as context:
        ash.rpc.autograd.backward(context, [target.weight.sum()])
    check("DDP_FORWARD", "NESTED_BACKWARD")
    ash.rpc.shutdown()
    check()

    with ash.patch_fsdp():
        model, reference = pair(sharder=_shard_as_a_framework_would)
        train(model, reference, steps=2)
        for_short_shards = ["COMPILE_CACHE_TAG"] if rank else []
        check(
            "FSDP2_FUNCTIONS",
            "FALLBACK_WARNINGS",
            "OPTIMIZER_HOOKS",
            "STATE_DICT_START",
            *for_short_shards,
        )
    patches.COMPILE_CACHE_TAG.undo()
    model, reference = pair()
    train(model, reference, steps=2)
    options = pytorchs_state_dicts.StateDictOptions(full_state_dict=True)
    pytorchs_state_dicts.get_model_state_dict(model, options=options)
    dcp.save(model.state_dict(), checkpoint_id=f"{folder}/dcp")
    ash.export(model, f"{folder}/exported")
    assert changes_since(before) == allowed
    dist.destroy_process_group()
    assert not changes_since(before)


def _fill(module):
    module.weight.fill_(1)


def _load(target, weights, before, allowed):
    assert changes_since(before) == allowed
    for _, weight in weights:
        target.weight.data.copy_(weight)


def _shard_as_a_framework_would(model):
    for module in (*model.blocks, model):
        torch.distributed.fsdp.fully_shard(module)


@pytest.mark.parametrize("size", [1, 2])
def test_no_entry_point_changes_pytorchs_classes_the_signals_or_imports(size, tmp_path, address):
    with Job(size) as job:
        job.run(use_every_entry_point, tmp_path, address)


def undo_everything(rank):
    originals = {
        target: pkgutil.resolve_name(target)
        for patch in patches.ALL
        if isinstance(patch, Wrappers) and patch not in OF_OTHER_PACKAGES
        for target in patch.targets
    }
    code = torch.distributed.tensor.distribute_tensor.__code__
    safe = set(torch.serialization.get_safe_globals())
    model = shard(Net())
    options = pytorchs_state_dicts.StateDictOptions(full_state_dict=True)
    pytorchs_state_dicts.get_model_state_dict(model, options=options)
    assert len(installed()) >= 8
    for patch in patches.ALL:
        patch.undo()
    assert not installed() and set(torch.serialization.get_safe_globals()) == safe
    assert all(pkgutil.resolve_name(target) is value for target, value in originals.items())
    assert torch.distributed.tensor.distribute_tensor.__code__ is code
    assert ash.ShardedTensor not in pkgutil.resolve_name(patches.FOREACH_TYPES.targets[0])
    assert not pkgutil.resolve_name("torch.optim.optimizer:_global_optimizer_pre_hooks")


def test_every_patch_can_be_undone():
    with Job(1) as job:
        job.run(undo_everything)


def drop_the_last_model(rank):
    model = shard(Net())
    squared(model, rank, 0).backward()
    assert patches.OPTIMIZER_HOOKS.is_installed
    del model
    gc.collect()
    assert not patches.OPTIMIZER_HOOKS.is_installed


def test_the_optimizer_hooks_go_with_the_last_sharded_model():
    with Job(1) as job:
        job.run(drop_the_last_model)


def run_unrelated_code(rank):
    handled = {torch.Tensor.numpy: "numpy", torch.Tensor.data.__get__: "data"}

    class Other(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return handled.get(func) or super().__torch_function__(func, types, args, kwargs)

    def hooks_a_parameter(parameter):
        parameter.register_hook(lambda gradient: gradient)
        return parameter * 2

    for as_dtensor in (False, True):
        model = ash.fully_shard(nn.Linear(2, 2), as_dtensor=as_dtensor)
        model(torch.ones(2)).sum().backward()
    other = torch.ones(2).as_subclass(Other)
    assert (other.numpy(), other.data) == ("numpy", "data")
    for function, value in (
        (hooks_a_parameter, nn.Parameter(torch.ones(2))),
        (lambda x: torch.Tensor.numpy(x) * 2, torch.ones(2)),
    ):
        assert torch.compile(function, backend="eager", fullgraph=True)(value).tolist() == [2, 2]


def test_unrelated_code_behaves_the_same_after_fully_shard():
    with Job(1) as job:
        job.run(run_unrelated_code)


def test_this_release_passes_every_check():
    for patch in patches.ALL:
        if patch not in OF_OTHER_PACKAGES:
            patch.check()


def test_a_patch_with_a_missing_target_changes_nothing():
    before = multiprocessing.cpu_count
    patch = Wrappers("", "", "", ["multiprocessing:cpu_count", "torch.nn.init:_gone"])
    with pytest.raises(UnsupportedError, match=r"torch\.nn\.init\._gone, which PyTorch 2\."):
        patch.install(lambda function: function, lambda function: function)
    assert multiprocessing.cpu_count is before and not patch.is_installed
    with pytest.raises(UnsupportedError, match="as a plain function"):
        InPlaceWrapper("", "", "", ["torch:add"]).check()


def full_state_without_the_first_step(rank):
    with mock.patch.object(patches.STATE_DICT_START, "targets", ["torch.nn.init:_gone"]):
        model = ash.fully_shard(nn.Linear(3, 4))
    options = state_dict.StateDictOptions(full_state_dict=True)
    weight = state_dict.get_model_state_dict(model, options=options)["weight"]
    assert type(weight) is torch.Tensor and torch.equal(weight, model.weight.full_tensor())


def test_full_state_dicts_stay_whole_if_pytorch_renames_their_first_step():
    with Job(2) as job:
        job.run(full_state_without_the_first_step)


def test_a_wrapper_that_another_library_has_wrapped_is_switched_off(monkeypatch):
    monkeypatch.setattr(multiprocessing, "cpu_count", lambda: 1)
    patch = Wrappers("", "", "", ["multiprocessing:cpu_count"])
    patch.install(lambda original: lambda: original() + 10)
    ours = multiprocessing.cpu_count
    multiprocessing.cpu_count = lambda: ours() + 100
    assert multiprocessing.cpu_count() == 111
    patch.undo()
    assert multiprocessing.cpu_count() == 101


def files_that_match(pattern):
    root = Path(ash.__file__).parent
    return {
        str(p.relative_to(root)) for p in root.rglob("*.py") if re.search(pattern, p.read_text())
    }


def test_only_the_list_of_patches_registers_anything_for_the_process():
    assert files_that_match(r"atexit\.register|register_at_fork|register_optimizer_step") == {
        "patches/__init__.py",
        "patches/kinds.py",
    }
    assert files_that_match(r"signal\.signal\(|sys\.meta_path\.|safe_globals\(") == {
        *("runtime/interrupts.py", "runtime/terminations.py"),
        *("runtime/imports.py", "tensor/adapters.py"),
    }


def test_the_stack_is_read_in_few_places_and_the_heap_in_none():
    stack = r"_getframe|walk_stack|currentframe|f_back|other_stacks\(|inspect\.stack"
    assert files_that_match(stack) - {"runtime/collector.py"} == {
        "comm/threads.py",
        *("comm/own_collectives.py", "comm/whereabouts.py"),  # both diagnose a stall
        "integrations/rebinding.py",  # only for the globals of a script that is in no module
    }
    assert not files_that_match(r"gc\.get_objects|gc\.get_referrers|gc\.unfreeze")


def full_state_of_a_buffer(rank, imports_first):
    if imports_first:
        import torch.distributed.checkpoint.state_dict
    import torch

    model, mesh = torch.nn.Module(), ash.init_device_mesh("cpu", (2,))
    model.register_buffer("b", ash.distribute_tensor(torch.arange(4.0), mesh, [ash.Shard(0)]))
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    found = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))["b"]
    assert type(found) is torch.Tensor and found.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("imports_first", [False, True])
def test_a_full_state_dict_gathers_buffers_of_a_model_with_no_shards(imports_first):
    with Job(2) as job:
        job.run(full_state_of_a_buffer, imports_first)
