"""`vllm serve`, and the example of reinforcement learning."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

import anyshard as ash
from tests.engines import models, serving

ROOT = Path(__file__).parents[2]


@contextmanager
def running(*words, **options):
    env = os.environ | serving.ENVIRONMENT | {"VLLM_SERVER_DEV_MODE": "1"}
    env["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"
    command = [sys.executable, *map(str, words)]
    with subprocess.Popen(command, env=env, cwd=ROOT, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(15)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def flags(options):
    for name, value in options.items():
        yield f"--{name.replace('_', '-')}"
        if value is not True:
            yield json.dumps(value) if isinstance(value, dict) else value


def is_up(client):
    with suppress(httpx.TransportError):
        return client.get("/health").is_success


def test_vllm_serve(tmp_path, address):
    models.model("llama", 0).save_pretrained(tmp_path)
    port = address.rpartition(":")[2]
    options = serving.OPTIONS | {"host": "127.0.0.1", "port": port, "skip_tokenizer_init": True}
    options |= {"dtype": "float32", "tensor_parallel_size": 2}
    with (
        running("-m", "vllm.entrypoints.cli.main", "serve", tmp_path, *flags(options)) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
        ash.Publisher("tcp://127.0.0.1:0") as publisher,
    ):
        while not is_up(client):
            assert server.poll() is None
            time.sleep(0.5)
        info = {"address": publisher.address, "name": "server"}
        client.post("/init_weight_transfer_engine", json={"init_info": info}).raise_for_status()
        client.post("/start_weight_update").raise_for_status()
        once = {"Connection": "close"}  # as the server does after an error, without saying so
        late = client.post("/update_weights", json={"update_info": {"timeout": 0.1}}, headers=once)
        assert late.is_error and "published nothing new" in late.text
        for version in (1, 2):
            publisher.publish(model := models.model("llama", version), version)
            client.post("/start_weight_update").raise_for_status()
            client.post("/update_weights", json={"update_info": {}}).raise_for_status()
            client.post("/finish_weight_update").raise_for_status()
            asked = {"prompt": models.PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 1}
            asked["return_tokens_as_token_ids"] = True
            reply = client.post("/v1/completions", json=asked).raise_for_status().json()
            logprobs, best = reply["choices"][0]["logprobs"], models.next_token(model).max(0)
            assert logprobs["tokens"] == [f"token_id:{best.indices}"]
            (found,) = logprobs["token_logprobs"]
            assert found == pytest.approx(best.values.item(), abs=1e-3)
            assert publisher.subscribers == {"server": version}


def test_the_reward_rises():
    words = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    words += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "examples/rl_with_vllm.py"]
    words += ["--engine", json.dumps(serving.OPTIONS | {"dtype": "float32"})]
    with running(*words, stdout=subprocess.PIPE, text=True) as example:
        output = example.communicate(timeout=380)[0]
    print(output)
    assert example.returncode == 0
    rewards, gaps = zip(
        *re.findall(r"reward (\S+), log-probabilities within (\S+)", output), strict=True
    )
    assert float(rewards[-1]) > float(rewards[0]) + 0.3
    assert max(map(float, gaps)) < 1e-2
