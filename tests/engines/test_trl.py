"""TRL's trainers on two sharded ranks, with `patch_trl`."""

import json
import re

import pytest

from tests.engines import models, serving
from tests.engines.programs import output_of, vllm_server


def gaps_of(folder, server, *runs):
    """TRL's own measure, for each run and step."""
    output = output_of("-m", "tests.engines.grpo", folder, server, *runs)
    return json.loads(re.search("^gaps (.*)", output, re.M)[1])


@pytest.fixture
def folder(tmp_path):
    models.save_with_tokenizer(models.model("llama", 0), tmp_path)
    return tmp_path


def test_a_server_follows_the_trainer(folder):
    runs = ["pytorch", "anyshard", "pytorch,lora", "anyshard,lora", "anyshard,rloo"]
    options = {"tensor_parallel_size": 2, "logprobs_mode": "processed_logprobs"}
    with vllm_server(folder, **options) as server:
        gaps = gaps_of(folder, server.base_url, "no sync", *runs)
    assert gaps["no sync"][0] < 1e-5 and gaps["no sync"][-1] > 0.1
    assert {run: max(gaps[run]) < 1e-5 for run in runs} == dict.fromkeys(runs, True)


@pytest.mark.parametrize("run", ["pytorch,sleep", "anyshard,lora,tensor parallel"])
def test_an_engine_in_each_rank_follows_the_trainer(folder, run):
    gaps = gaps_of(folder, "colocate", run)[run]
    assert len(gaps) == 3 and max(gaps) < 1e-5


def test_a_float8_server_of_a_mixture_follows_the_trainer(tmp_path):
    models.save_with_tokenizer(model := models.model("experts", 0), tmp_path / "trainer")
    models.save_in_float8(model, tmp_path / "engine")
    with vllm_server(
        tmp_path / "engine", tokenizer=tmp_path / "trainer", dtype="bfloat16"
    ) as server:
        gaps = gaps_of(tmp_path / "trainer", server.base_url, "no sync", "anyshard")
    assert max(gaps["anyshard"]) < gaps["no sync"][-1] / 2


def test_the_examples_reward_rises(tmp_path):
    engine = json.dumps(serving.OPTIONS | {"dtype": "float32"})
    output = output_of("examples/grpo.py", "--output", tmp_path, "--engine", engine)
    rewards = [float(each) for each in re.findall(r"'reward': '?([\d.e-]+)", output)]
    gaps = re.findall(r"logp_difference/max': '?([\d.e-]+)", output)
    assert rewards[-1] > rewards[0] + 0.3 and max(map(float, gaps)) < 1e-3
