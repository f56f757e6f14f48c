import compileall
import gc
import os
import socket
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import anyshard
from tests.support import s3, simgpu
from tests.support.jobs import close_shared_jobs

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def pytest_configure(config):
    s3.stay_on_loopback()
    # Under PYTHONDONTWRITEBYTECODE, every new rank would otherwise compile these again.
    for package in (anyshard.__file__, __file__):
        compileall.compile_dir(Path(package).parent, quiet=2)
    folder = tempfile.TemporaryDirectory(prefix="anyshard-config-")
    os.environ["XDG_CONFIG_HOME"] = folder.name  # for the key file; ranks inherit it
    config.add_cleanup(folder.cleanup)
    reports = tempfile.TemporaryDirectory(prefix="anyshard-reports-")
    os.environ["SIM_REPORTS"] = reports.name
    config.add_cleanup(reports.cleanup)


@pytest.fixture
def address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


# Their runs on the simulator, which is slow, belong to `make test-integrations`.
SLOW_WHEN_SIMULATED = (
    "comm/test_watchdog.py",
    "fsdp/test_accelerator_budgets.py",
    "fsdp/test_training.py",
    "simgpu/test_simulator.py",
    "fsdp/test_api.py",
    "fsdp/test_as_fsdp2.py",
    "fsdp/test_extensions.py",
    "fsdp/test_inference.py",
    "fsdp/test_models.py",
    "fsdp/test_reductions.py",
    "fsdp/test_replay.py",
    "fsdp/test_steps.py",
    "fsdp/test_unsharded.py",
    "rules/test_computing.py",
    "tensor/test_fills.py",
    "tensor/test_operators.py",
)
SLOW_FILES = ("test_clusters", "test_fuzz", "test_many_subscribers")
QUICK_SEEDS = 6


def is_slow_on_the_cpu(item):
    """These belong there too: repeats over other transports and seeds, and a few long kinds."""
    package, case = item.path.parent.name, item.name.partition("[")[2]
    is_repeat = ("c10d" in case or "collectives" in case) and package != "move"
    seed = item.callspec.params.get("seed", 0) if case else 0
    compiles = package == "fsdp" and "compile" in item.originalname
    return is_repeat or seed >= QUICK_SEEDS or compiles or item.path.stem in SLOW_FILES


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        is_simulated = simgpu.is_active() and item.get_closest_marker("accelerator")
        if is_simulated and str(item.path).endswith(SLOW_WHEN_SIMULATED):
            item.add_marker(pytest.mark.integration)
        if is_slow_on_the_cpu(item):
            item.add_marker(pytest.mark.core)
            item.add_marker(pytest.mark.integration)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector from walking all that the tests import, again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("accelerator") and not torch.accelerator.is_available():
        pytest.skip("no accelerator")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Fails a test in which any process, even one that has died, made the simulator report."""
    try:
        return (yield)
    finally:
        if reports := simgpu.collect_reports():
            pytest.fail(f"the simulated accelerator reports:\n{reports}", pytrace=False)


def pytest_sessionfinish():
    close_shared_jobs()
