"""Compiles the null runtime, once for each version of its source and of PyTorch."""

import hashlib
import importlib.metadata
import importlib.util
import os
import re
import subprocess
from pathlib import Path

_SOURCE = Path(__file__).resolve().with_name("null.cpp")
_ROOT = _SOURCE.parents[3]
_LIBRARY = "libcuda.so.1"
_STUBBED = re.compile(r"(?:__cuda|cuda|cu|cublas|nccl|nvml)[A-Z]\w*")


def _folders_of(package):
    return [Path(each) for each in importlib.util.find_spec(package).submodule_search_locations]


def _header(pattern):
    """The runtime's headers are in an nvidia wheel. Some include crt/, which only triton has."""
    folders = _folders_of("nvidia") + _folders_of("triton")
    return next(file for folder in folders for file in folder.rglob(pattern))


def _stubs():
    """A weak function that returns success, for each that PyTorch links to or looks up by name."""
    libraries = _folders_of("torch")[0] / "lib"
    linked = ["nm", "--dynamic", "--undefined-only", "--format=just-symbols"]
    commands = [*linked, *libraries.glob("*.so")], ["strings", libraries / "libc10_cuda.so"]
    names = {"cuInit", "nvmlInit"}
    for command in commands:
        lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        names.update(filter(_STUBBED.fullmatch, re.sub("@.*", "", lines).splitlines()))
    return "".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in names)


def build():
    """The folder with the library. It shadows the runtime and NCCL, and is the driver and NVML."""
    version = importlib.metadata.version("torch")
    digest = hashlib.sha256(version.encode() + _SOURCE.read_bytes()).hexdigest()[:16]
    folder = _ROOT / "build" / "nullcuda" / digest
    if not (folder / "libnvidia-ml.so.1").exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "stubs.c").write_text(_stubs())
        command = ["g++", "-O1", "-fPIC", "-shared", "-pthread", f"-Wl,-soname,{_LIBRARY}"]
        command += ["-isystem", _header("cuda_runtime_api.h").parent]
        command += ["-idirafter", _header("crt/host_defines.h").parents[1]]
        command += [_SOURCE, "-x", "c", folder / "stubs.c", "-ldl", "-o", folder / _LIBRARY]
        subprocess.run(command, check=True)
        (folder / "libnvidia-ml.so.1").symlink_to(_LIBRARY)
    return folder


def environment():
    """The variables of a process that has the null runtime, as its children then do."""
    folder = build()
    paths = os.pathsep.join(filter(None, (str(folder), os.environ.get("LD_LIBRARY_PATH"))))
    variables = {"LD_PRELOAD": str(folder / _LIBRARY), "LD_LIBRARY_PATH": paths}
    return {
        name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"
    } | variables
