"""Real launchers: `anyshard.run` under each, and the example that fine-tunes a hub model."""

import json
import re
import subprocess
import sys

import pytest
from peft import AutoPeftModelForCausalLM

from tests.support.examples import EXAMPLES

TORCHRUN = [
    *("torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"),
    *("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
]
ACCELERATE = [
    *("accelerate.commands.accelerate_cli", "launch", "--use_fsdp", "--fsdp_version=2"),
    *("--num_processes=2", "--main_process_ip=127.0.0.1", "--main_process_port=0"),
]

UNEDITED = """
import json, pathlib, sys
import torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
model = torch.nn.Linear(2, 4)
fully_shard(model)
model(torch.full((2,), 2.0 * dist.get_rank())).sum().backward()
report = {
    "arguments": sys.argv[1:],
    "gradient": model.weight.grad.to_local().tolist(),
    "is ours": isinstance(model, sys.modules["anyshard"].FSDPModule),
}
pathlib.Path(f"{dist.get_rank()}.json").write_text(json.dumps(report))
dist.destroy_process_group()
"""


def launch(command, folder, seconds):
    """The output. A launcher that overruns is asked to stop, so that it ends its ranks."""
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, "-m", *command], cwd=folder, **output) as launcher:
        try:
            printed, _ = launcher.communicate(timeout=seconds)
        finally:
            launcher.terminate()
    assert launcher.returncode == 0, printed
    return printed


@pytest.mark.parametrize("program", [["train.py"], ["-m", "train"]], ids=["script", "module"])
@pytest.mark.parametrize("launcher", [TORCHRUN, ACCELERATE], ids=["torchrun", "accelerate"])
def test_a_script_that_is_not_edited_gets_anyshard(tmp_path, launcher, program):
    (tmp_path / "train.py").write_text(UNEDITED)
    arguments = ["--steps", "3", "two words", "-m"]
    launch([*launcher, "-m", "anyshard.run", *program, *arguments], tmp_path, 100)
    for rank in range(2):
        report = json.loads((tmp_path / f"{rank}.json").read_text())
        assert report == {"arguments": arguments, "gradient": [[1, 1], [1, 1]], "is ours": True}


@pytest.mark.timeout(400)
def test_the_lora_example_improves_a_real_model(tmp_path):
    options = ["--steps", "8", "--tokens", "64", "--save", "adapter"]
    printed = launch([*TORCHRUN, EXAMPLES / "finetune_lora.py", *options], tmp_path, 300)
    assert int(re.search(r"anyshard sharded (\d+) modules", printed)[1]) > 6
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", printed).groups())
    assert after < before
    state = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter").state_dict()
    learned = [tensor for name, tensor in state.items() if "lora_B" in name]  # they start at zero
    assert learned and all(tensor.any(dim=1).all() for tensor in learned)
