"""`python -m benchmarks [NAME ...]` runs the named benchmarks, or all, one after another."""

import importlib
import pkgutil
import sys

import benchmarks

if __name__ == "__main__":
    found = [module.name for module in pkgutil.iter_modules(benchmarks.__path__)]
    known = [name for name in found if name not in ("__main__", "harness")]
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"no benchmark is called {', '.join(sorted(unknown))}; choose from {known}")
    for name in sys.argv[1:] or known:
        importlib.import_module(f"benchmarks.{name}").main()
