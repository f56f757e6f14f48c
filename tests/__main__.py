"""`make test`: the tests on the CPU and, beside them, those marked `accelerator`.

The latter run on the simulated accelerator, or on a real one if PyTorch is built for that.
With `--integration` it runs the tests with that mark instead.
"""

import os
import subprocess
import sys
import tempfile

from tests.simgpu import build

PYTEST = [sys.executable, "-m", "pytest"]


def main(arguments):
    is_integration = "--integration" in arguments
    arguments = [each for each in arguments if each != "--integration"]
    part = "integration" if is_integration else "not integration"
    workers = [] if is_integration else ["-n", "2", "--dist", "loadfile"]
    obstacle = build.obstacle()
    command = PYTEST if obstacle else [sys.executable, "-m", "tests.simgpu", "--"]
    heading = (
        f"The accelerator tests, which skip without hardware. Nothing is simulated: {obstacle}."
        if obstacle
        else "The accelerator tests, on a simulated accelerator."
    )
    with tempfile.TemporaryFile("w+") as log:
        command = [*command, "-m", f"accelerator and {part}", "-p", "no:cacheprovider", *arguments]
        with subprocess.Popen(command, stdout=log, stderr=log) as on_accelerator:
            on_cpu = subprocess.run(
                [*PYTEST, "-m", f"not accelerator and {part}", *workers, *arguments],
                env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
            )
        log.seek(0)
        print(f"\n{heading}\n{log.read()}", end="")
    return on_cpu.returncode or on_accelerator.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
