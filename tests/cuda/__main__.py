"""Runs this folder's tests on PyTorch's CUDA build, over the null runtime."""

import os
import sys

from tests.support.nullcuda import build

command = [sys.executable, "-m", "pytest", os.path.dirname(__file__), *sys.argv[1:]]
os.execve(sys.executable, command, build.environment())
