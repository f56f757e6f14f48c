"""`make test`: the tests on the CPU and, beside them, those marked `accelerator`.

The latter run on the simulated accelerator, or on a real one if PyTorch is built for that.
With `--integration` it runs the tests with that mark instead. With `--upstream` it runs, on the CPU
alone, the tests of the packages that depend most on PyTorch's release.
"""

import os
import subprocess
import sys
import tempfile

from tests.support.simgpu import build

PYTEST = [sys.executable, "-m", "pytest"]
WORKERS = ["-n", "2", "--dist", "loadfile"]
CPU_ONLY = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
CORE = [
    "checkpoint",
    "comm",
    "fsdp",
    "integrations",
    "move",
    "patches",
    "runtime",
    "state",
    "tensor",
]


def run_upstream(arguments):
    # Of the integration tests, it takes those that are there only because they are slow.
    chosen = ["-m", "not accelerator and (core or not integration)"]
    folders = [f"tests/{package}" for package in CORE]
    command = [*PYTEST, *chosen, *WORKERS, *folders, *arguments]
    return subprocess.run(command, env=CPU_ONLY).returncode


def run_on_cpu_and_accelerator(is_integration, arguments):
    part = "integration" if is_integration else "not integration"
    workers = [] if is_integration else WORKERS
    obstacle = build.obstacle()
    command = PYTEST if obstacle else [sys.executable, "-m", "tests.support.simgpu", "--"]
    heading = (
        f"The accelerator tests, which skip without hardware. Nothing is simulated: {obstacle}."
        if obstacle
        else "The accelerator tests, on a simulated accelerator."
    )
    with tempfile.TemporaryFile("w+") as log:
        command = [*command, "-m", f"accelerator and {part}", "-p", "no:cacheprovider", *arguments]
        with subprocess.Popen(command, stdout=log, stderr=log) as on_accelerator:
            on_cpu = subprocess.run(
                [*PYTEST, "-m", f"not accelerator and {part}", *workers, *arguments], env=CPU_ONLY
            )
        log.seek(0)
        print(f"\n{heading}\n{log.read()}", end="")
    return on_cpu.returncode or on_accelerator.returncode


def main(arguments):
    rest = [argument for argument in arguments if argument not in ("--integration", "--upstream")]
    if "--upstream" in arguments:
        return run_upstream(rest)
    return run_on_cpu_and_accelerator("--integration" in arguments, rest)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
