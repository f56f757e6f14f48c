"""`python -m tests.support.simgpu -- ARGS` runs pytest on the simulated accelerator."""

import os
import sys

from tests.support.simgpu import build

if reason := build.obstacle():
    sys.exit(f"The simulated accelerator can't run: {reason}.")
arguments = sys.argv[2:] if sys.argv[1:2] == ["--"] else sys.argv[1:]
os.execve(sys.executable, [sys.executable, "-m", "pytest", *arguments], build.environment())
