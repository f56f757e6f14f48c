"""`python -m anyshard.run` runs a script or a module as Python would, with `patch_fsdp` on."""

import builtins
import os
import pkgutil
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NoReturn

import anyshard

USAGE = """\
usage: python -m anyshard.run SCRIPT [ARGUMENT ...]
       python -m anyshard.run -m MODULE [ARGUMENT ...]

Runs the program with anyshard in place of PyTorch's fully_shard. For several ranks, put
`torchrun ...` or `accelerate launch ...` in place of `python`."""


def _refuse(problem: str) -> NoReturn:
    print(f"anyshard.run: {problem}\n\n{USAGE}", file=sys.stderr)
    sys.exit(2)


def _from_spec(spec: ModuleSpec | None, name: str) -> tuple[ModuleType, CodeType]:
    loader: Any = spec and spec.loader
    if spec is None or not hasattr(loader, "get_code") or not (code := loader.get_code(spec.name)):
        _refuse(f"there is no module {name!r} to run")
    return module_from_spec(spec), code


def _load_module(name: str) -> tuple[ModuleType, CodeType]:
    """A module, or the `__main__` of a package. Finding it imports the packages above it."""
    try:
        spec = find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # one of those packages lacks something of its own
        spec = None
    if spec is not None and spec.submodule_search_locations is not None:
        return _load_module(f"{name}.__main__")
    return _from_spec(spec, name)


def _load_script(given: str) -> tuple[ModuleType, CodeType]:
    """A file, or the `__main__` of a folder or zip file. Its folder comes first in `sys.path`."""
    path = os.path.join(os.getcwd(), given)
    if not sys.flags.safe_path:
        del sys.path[0]  # the working directory, from `python -m`
    if (importer := pkgutil.get_importer(path)) is not None:
        sys.path.insert(0, path)
        return _from_spec(importer.find_spec("__main__"), os.path.join(given, "__main__"))
    try:
        source = Path(path).read_bytes()
    except OSError as error:
        _refuse(f"cannot open {given!r}: {error.strerror}")
    if not sys.flags.safe_path:
        sys.path.insert(0, str(Path(path).resolve().parent))
    module = ModuleType("__main__")
    vars(module).update(
        __file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path)
    )
    return module, compile(source, path, "exec", dont_inherit=True)


def main() -> None:
    match sys.argv[1:]:
        case ["-h" | "--help", *_]:
            print(USAGE)
            return
        case ["-m", name, *arguments] if name[:1] not in ("", ".", "-"):
            sys.argv[:] = ["-m", *arguments]
            anyshard.patch_fsdp()
            module, code = _load_module(name)
            sys.argv[0] = code.co_filename
        case ["-m", *_]:
            _refuse("-m needs a module's full name")
        case [script, *arguments] if not script.startswith("-"):
            sys.argv[:] = [script, *arguments]
            module, code = _load_script(script)
            anyshard.patch_fsdp()
        case [option, *_]:
            _refuse(f"{option} is not an option; the program's own come after its name")
        case _:
            _refuse("name a script or a module")
    # It stays `__main__` after its last line, for threads and exit handlers that pickle.
    vars(module).update(__name__="__main__", __builtins__=builtins)
    sys.modules["__main__"] = module
    exec(code, vars(module))


if __name__ == "__main__":
    main()
