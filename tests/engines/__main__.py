"""Runs these tests in a network namespace that has only loopback, if one can be made.

With `--run`, it runs the command that follows instead.
"""

import os
import subprocess
import sys

from huggingface_hub import snapshot_download

from tests.engines.serving import REAL_MODEL

ALONE = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]

if __name__ == "__main__":
    snapshot_download(REAL_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    try:
        prefix = ALONE * (subprocess.run([*ALONE, "true"], capture_output=True).returncode == 0)
    except FileNotFoundError:
        prefix = []
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--timeout=400",
        *(sys.argv[1:] or ["tests/engines"]),
    ]
    command = [*prefix, *(sys.argv[2:] if sys.argv[1:2] == ["--run"] else command)]
    sys.exit(subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}).returncode)
