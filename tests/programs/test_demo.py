import argparse
import io
import runpy
from contextlib import redirect_stdout

import pytest
import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from tests.support.examples import EXAMPLES, torchrun
from tests.support.jobs import Job

pytestmark = pytest.mark.integration


def test_the_resharding_demo_moves_a_users_file(tmp_path):
    tensors = {"w": torch.randn(5, 3), "scalar": torch.tensor(2), "none": torch.ones(0, 2)}
    save_file(tensors, path := tmp_path / "my model.safetensors")
    done = torchrun(4, EXAMPLES / "reshard_model.py", path)
    assert done.returncode == 0, done.stderr
    assert "3 tensors" in done.stdout and done.stdout.count(" match ") == 4


def test_offline_it_says_that_the_weights_are_generated(tmp_path):
    done = torchrun(
        4, EXAMPLES / "reshard_model.py", HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path)
    )
    assert done.returncode == 0, done.stderr
    assert "generated weights" in done.stdout and done.stdout.count(" match ") == 4
    ways = ("process_vm_readv", "mapped memory", "shared memory")
    assert all(way in done.stdout for way in ways), done.stdout


@pytest.fixture(scope="module")
def tiny_llama(tmp_path_factory):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 40}
    config = LlamaConfig(
        **sizes, num_attention_heads=4, num_key_value_heads=2, tie_word_embeddings=True
    )
    LlamaForCausalLM(config).save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


def play(rank, model, address, role, pytorch_fsdp):
    options = {"model": model, "address": address, "steps": 2, "pytorch_fsdp": pytorch_fsdp}
    with redirect_stdout(printed := io.StringIO()):
        runpy.run_path(EXAMPLES / "weight_sync.py")[role](argparse.Namespace(**options))
    return printed.getvalue()


def test_the_server_gets_the_trainers_logits_from_either_fully_shard(tiny_llama, address):
    with Job(2) as trainer, Job(2) as server:
        for pytorch_fsdp in (False, True):
            server.start(play, tiny_llama, address, "serve", pytorch_fsdp)
            trainer.run(play, tiny_llama, address, "train", pytorch_fsdp)
            assert server.finish()[0].count("gives the trainer's logits") == 2
