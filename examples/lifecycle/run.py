"""A model's whole way: from the hub, through training and a checkpoint, to a serving job.

    python examples/lifecycle/run.py [HUB_ID | FOLDER]

This file fetches the model and starts three jobs under torchrun. `jobs.py` is what they do.
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def find_model(name, scratch):
    """A folder with the model. Only the default one has a stand-in."""
    if Path(name).is_dir():
        return name
    try:
        return snapshot_download(name, allow_patterns=["config.json", "*.safetensors*"])
    except Exception as error:
        if name != DEFAULT_MODEL:
            sys.exit(f"{name} is no folder, and the hub gave {type(error).__name__}")
    from transformers import LlamaConfig, LlamaForCausalLM

    print(f"{name} is out of reach (offline?), so this is a small Llama with generated weights")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4}
    LlamaForCausalLM(LlamaConfig(vocab_size=256, **sizes)).save_pretrained(f"{scratch}/model")
    return f"{scratch}/model"


def start(job, ranks, *arguments):
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, Path(__file__).with_name("jobs.py"), job, *arguments]
    return subprocess.Popen(command, env={"OMP_NUM_THREADS": "1", **os.environ})


def finish(*jobs):
    try:
        for job in jobs:
            if job.wait():
                sys.exit(job.returncode)
    finally:
        for job in jobs:
            job.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help="a Llama-style model")
    name = parser.parse_args().model
    with tempfile.TemporaryDirectory() as scratch, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
        probe.close()
        arguments = find_model(name, scratch), scratch, address
        print(f"\nTraining, saving, resuming and serving {name}", flush=True)
        finish(start("begin", 2, *arguments))
        finish(start("resume", 3, *arguments), start("serve", 2, *arguments))


if __name__ == "__main__":
    main()
