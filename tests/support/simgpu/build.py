"""Compiles the simulator, once for each version of its sources and of PyTorch."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import runpy
import shutil
import subprocess
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
_SOURCES = Path(__file__).resolve().parent / "csrc"
_FLAGS = ["-std=c++20", "-O0", "-shared", "-fPIC", "-fvisibility=hidden", "-DUSE_DISTRIBUTED"]


def _torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent


def obstacle():
    """Why the simulator can't run on this machine, or None."""
    version = runpy.run_path(str(_torch_folder() / "version.py"))
    if any(version.get(kind) for kind in ("cuda", "hip", "xpu")):
        return "this PyTorch is built for a real accelerator"
    plugins = importlib.metadata.entry_points(group="torch.backends")
    if others := sorted(plugins.names - {"sim"}):
        return f"PyTorch has another accelerator, {others[0]}"
    if shutil.which("g++") is None:
        return "there is no g++"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers are not installed"
    return None


def build():
    """The folder that, on PYTHONPATH, makes `import torch` load the simulator."""
    versions = importlib.metadata.version("torch"), sysconfig.get_config_var("SOABI")
    digest = hashlib.sha256(repr((versions, _FLAGS, __name__)).encode())
    for source in sorted(_SOURCES.iterdir()):
        digest.update(source.read_bytes())
    folder = ROOT / "build" / "simgpu" / digest.hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "_sim.so").exists():
            _declare_plugin(folder / "simgpu-0.dist-info")
            _compile(folder / "partial")
            (folder / "partial").rename(folder / "_sim.so")
    return folder


def _declare_plugin(folder):
    folder.mkdir(exist_ok=True)
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: simgpu\nVersion: 0\n")
    (folder / "entry_points.txt").write_text(
        "[torch.backends]\nsim = tests.support.simgpu.plugin:install\n"
    )


def _compile(target):
    torch = _torch_folder()
    headers = torch / "include", torch / "include/torch/csrc/api/include"
    command = ["g++", *_FLAGS, _SOURCES / "module.cpp", "-o", target]
    command += [f"-isystem{folder}" for folder in (*headers, sysconfig.get_path("include"))]
    command += [f"-L{torch / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    subprocess.run(command, check=True)


def environment():
    """The variables of a process that has the simulator, as its children then do."""
    paths = [os.environ.get("PYTHONPATH"), str(build()), str(ROOT)]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
