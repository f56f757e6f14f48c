"""`patch_fsdp` and `anyshard.run`. Real frameworks and launchers are in tests/frameworks."""

import copy
import importlib
import importlib.util
import inspect
import os
import pickle
import runpy
import subprocess
import sys
import warnings
import zipfile
from types import ModuleType
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp import fully_shard as shard_by_alias
from torch.distributed.tensor import DTensor

import anyshard as ash
from tests.support.jobs import Job, on_ranks

NAMES = ("fully_shard", "register_fsdp_forward_method", "share_comm_ctx")
PATHS = {
    "torch.distributed.fsdp": NAMES,
    "torch.distributed.fsdp._fully_shard": NAMES,
    "torch.distributed.fsdp._fully_shard._fully_shard": NAMES,
    "torch.distributed._composable.fsdp": NAMES[:2],
    "torch.distributed._composable.fsdp.fully_shard": NAMES[:2],
    __name__: ["shard_by_alias"],
}


def functions():
    modules = {path: importlib.import_module(path) for path in PATHS}
    return [getattr(modules[path], name) for path, names in PATHS.items() for name in names]


def is_ours(function):
    return function.__module__.startswith("anyshard")


def test_every_import_path_is_switched_and_restored():
    before = functions()
    classes = fsdp.FSDPModule, fsdp.MixedPrecisionPolicy, fsdp.CPUOffloadPolicy
    with mock.patch.object(main := sys.modules["__main__"], "fs", fsdp.fully_shard, create=True):
        patch = ash.patch_fsdp()
        during = [*functions(), main.fs]
        assert classes == (fsdp.FSDPModule, fsdp.MixedPrecisionPolicy, fsdp.CPUOffloadPolicy)
        patch.undo()
        assert main.fs is before[0]
    assert all(map(is_ours, during)) and not any(map(is_ours, before))
    assert functions() == before


def test_the_stand_in_takes_pytorchs_arguments_and_pickles():
    theirs = inspect.signature(fsdp.fully_shard).parameters.keys()
    with ash.patch_fsdp():
        assert theirs <= inspect.signature(fsdp.fully_shard).parameters.keys()
        assert pickle.loads(pickle.dumps(fsdp.fully_shard)) is fsdp.fully_shard


def test_patches_nest_repeat_and_end_in_any_order():
    constructor = nn.parallel.DistributedDataParallel.__init__
    first, second = ash.patch_fsdp(), ash.patch_fsdp()
    first.undo()
    first.undo()
    with ash.patch_fsdp():
        pass
    assert is_ours(fsdp.fully_shard)
    second.undo()
    assert not is_ours(fsdp.fully_shard)
    with pytest.raises(ZeroDivisionError), first:
        assert is_ours(fsdp.fully_shard)
        raise ZeroDivisionError
    assert not is_ours(fsdp.fully_shard)
    assert nn.parallel.DistributedDataParallel.__init__ is constructor


def test_undo_restores_a_module_that_was_imported_meanwhile(monkeypatch):
    monkeypatch.setitem(sys.modules, "late", late := ModuleType("late"))
    with ash.patch_fsdp():
        exec("from torch.distributed.fsdp import fully_shard as wrap", vars(late))
        exec("from anyshard import fully_shard, register_fsdp_forward_method", vars(late))
        assert is_ours(late.wrap)
    assert late.wrap is fsdp.fully_shard and late.fully_shard is ash.fully_shard
    assert late.register_fsdp_forward_method is ash.register_fsdp_forward_method


def test_a_script_that_is_in_no_module_is_switched():
    names = {"ash": ash, "fully_shard": fsdp.fully_shard, "is_ours": is_ours}
    exec("with ash.patch_fsdp(): was_ours = is_ours(fully_shard)", names)
    assert names["was_ours"] and names["fully_shard"] is fsdp.fully_shard


def test_lazy_modules_stay_asleep(tmp_path, monkeypatch):
    (tmp_path / "asleep.py").write_text("raise ImportError('woken')")
    spec = importlib.util.spec_from_file_location("asleep", tmp_path / "asleep.py")
    monkeypatch.setitem(sys.modules, "asleep", lazy := importlib.util.module_from_spec(spec))
    importlib.util.LazyLoader(spec.loader).exec_module(lazy)
    monkeypatch.setitem(sys.modules, "blocked", None)
    ash.patch_fsdp().undo()
    with pytest.raises(ImportError, match="woken"):
        vars(lazy)


class Scorer(nn.Linear):
    def score(self, x):
        return x @ self.weight.T + self.bias


@on_ranks(2, transports=["auto"])
def test_a_model_keeps_the_engine_that_sharded_it(rank):
    torch.manual_seed(0)
    plain, x = Scorer(3, 5), torch.randn(2, 3)
    plain(x).sum().div(2).backward()
    theirs = shard_by_alias(copy.deepcopy(plain))
    state = fsdp.fully_shard.state(theirs)
    with ash.patch_fsdp():
        ours = shard_by_alias(copy.deepcopy(plain), mp_policy=fsdp.MixedPrecisionPolicy())
        assert fsdp.fully_shard.state(theirs) is state and fsdp.fully_shard.state(plain) is None
        assert fsdp.fully_shard.state(ours) is ash.fully_shard.state(ours) is not None
        for model in (plain, theirs, ours):
            fsdp.register_fsdp_forward_method(model, "score")
        fsdp.share_comm_ctx([theirs, ours])
        with pytest.raises(ValueError, match="this Scorer is not one"):
            fsdp.share_comm_ctx([ours, plain])
    assert isinstance(ours, ash.FSDPModule) and not isinstance(theirs, ash.FSDPModule)
    for model in (theirs, ours):
        model.zero_grad()
        model.score(x[rank]).sum().backward()
        assert isinstance(model, fsdp.FSDPModule) and isinstance(model.weight.grad, DTensor)
        torch.testing.assert_close(model.weight.grad.full_tensor(), plain.weight.grad)


@on_ranks(2, transports=["auto"])
def test_pytorchs_companions_work_or_are_loud_after_undo(rank):
    torch.manual_seed(0)
    plain, x = Scorer(3, 5), torch.randn(3)
    with ash.patch_fsdp():
        models = [shard_by_alias(copy.deepcopy(plain)) for _ in range(2)]
    assert fsdp.fully_shard.state(models[0]) is ash.fully_shard.state(models[0])
    fsdp.share_comm_ctx(models)
    fsdp.register_fsdp_forward_method(models[0], "score")
    with pytest.raises(NotImplementedError, match=r"anyshard\.register_fsdp_forward_method"):
        models[0].score(x)
    ash.register_fsdp_forward_method(models[1], "score")
    torch.testing.assert_close(models[1].score(x), plain(x))


@on_ranks(2, transports=["auto"])
def test_it_warns_when_a_framework_passes_it_by(rank):
    def warned(wrap, **options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            wrap(nn.Linear(2, 2), **options)
        return " ".join(str(w.message) for w in caught if "patch_fsdp" in str(w.message))

    ddp, cpu = nn.parallel.DistributedDataParallel, torch.device("cpu")
    with ash.patch_fsdp():
        assert "FSDP1" in warned(fsdp.FullyShardedDataParallel, device_id=cpu)
        assert not warned(ddp)
        with mock.patch.dict(os.environ, ACCELERATE_USE_FSDP="true"):
            assert "chose DDP" in warned(ddp)
    assert not warned(fsdp.FullyShardedDataParallel, device_id=cpu)


PROGRAM = """
import pickle, sys

class Setting:
    pass

assert type(pickle.loads(pickle.dumps(Setting()))) is Setting
facts = repr((__name__, __file__, __package__, __spec__ and __spec__.name, sys.argv, sys.path[0]))
print(facts)
sys.exit(7)
"""


@pytest.fixture
def programs(tmp_path):
    (tmp_path / "tools").mkdir()
    for name in ("train.py", "__main__.py"):
        (tmp_path / "tools" / name).write_text(PROGRAM)
    (tmp_path / "link.py").symlink_to("tools/train.py")
    with zipfile.ZipFile(tmp_path / "tools.zip", "w") as archive:
        archive.writestr("__main__.py", PROGRAM)
    return tmp_path


def run_in_this_process(rank, folder, arguments):
    """As `python -m anyshard.run`, in a process that has imported torch already."""
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    sys.argv = ["run.py", *arguments]
    with pytest.raises(SystemExit) as ending:
        runpy.run_module("anyshard.run", run_name="__main__")
    return sys.modules["__main__"].facts, ending.value.code, is_ours(fsdp.fully_shard)


@pytest.mark.parametrize(
    "program", ["tools/train.py", "link.py", "tools", "tools.zip", "-m tools.train", "-m tools"]
)
def test_the_runner_runs_a_program_as_python_does(programs, program):
    arguments = [*program.split(), "--help", "-m", "two words"]
    command = [sys.executable, "-S", *arguments]
    direct = subprocess.run(command, cwd=programs, capture_output=True, text=True)
    with Job(1, backend=None) as job:
        [result] = job.run(run_in_this_process, programs, arguments)
    assert result == (direct.stdout.strip(), direct.returncode, True)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("", "name a script or a module"),
        ("-m", "-m needs a module's full name"),
        ("-m .train", "-m needs a module's full name"),
        ("--steps 3 train.py", "--steps is not an option"),
        ("missing.py", "cannot open 'missing.py': No such file"),
        (".", "there is no module './__main__'"),
        ("-m missing.train", "there is no module 'missing.train'"),
        ("-m json", "there is no module 'json.__main__'"),
        ("-m sys", "there is no module 'sys'"),
    ],
)
def test_the_runner_explains_bad_usage(tmp_path, monkeypatch, capsys, arguments, problem):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "argv", ["run.py", *arguments.split()])
    with mock.patch.object(ash, "patch_fsdp"), pytest.raises(SystemExit) as ending:
        runpy.run_module("anyshard.run", run_name="__main__")
    printed = capsys.readouterr().err
    assert ending.value.code == 2 and problem in printed and "usage:" in printed
