import os
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

EXAMPLES = Path(__file__).parents[1] / "examples"


def torchrun(ranks, script, *args, **env):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **env}
    return subprocess.run([*command, script, *args], capture_output=True, text=True, env=env)


def test_the_resharding_demo_moves_a_users_file(tmp_path):
    tensors = {"w": torch.randn(5, 3), "scalar": torch.tensor(2), "none": torch.ones(0, 2)}
    save_file(tensors, path := tmp_path / "my model.safetensors")
    done = torchrun(4, EXAMPLES / "reshard_model.py", path)
    assert done.returncode == 0, done.stderr
    assert "3 tensors" in done.stdout and done.stdout.count(" match\n") == 4


def test_offline_it_says_that_the_weights_are_generated(tmp_path):
    done = torchrun(
        4, EXAMPLES / "reshard_model.py", HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path)
    )
    assert done.returncode == 0, done.stderr
    assert "generated weights" in done.stdout and done.stdout.count(" match\n") == 4
