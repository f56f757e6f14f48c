"""`python -m benchmarks [NAME ...]` runs the named benchmarks, or all, one after another."""

import importlib
import pkgutil
import subprocess
import sys
from pathlib import Path

import benchmarks

BUILD = Path(__file__).resolve().parents[1] / "build"
ENVIRONMENTS = {
    "trainer": BUILD / "frameworks",
    "kills": BUILD / "frameworks",
    "engine": BUILD / "engines",
    "rl": BUILD / "engines",
    "foreign": BUILD / "foreign",
}


def run(name):
    """Some run in an environment of their own, if `make` has built that."""
    if (own := ENVIRONMENTS.get(name)) and own.exists() and not own.samefile(sys.prefix):
        command = [own / "bin/python", "-m", "benchmarks", name]
        if own.name == "engines":
            command = [own / "bin/python", "-m", "tests.engines", "--run", *command]
        subprocess.run(command, check=True)
    else:
        importlib.import_module(f"benchmarks.{name}").main()


if __name__ == "__main__":
    found = [module.name for module in pkgutil.iter_modules(benchmarks.__path__)]
    known = [name for name in found if name not in ("__main__", "harness")]
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"no benchmark is called {', '.join(sorted(unknown))}; choose from {known}")
    for name in sys.argv[1:] or known:
        run(name)
