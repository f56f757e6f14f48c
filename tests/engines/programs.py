"""Runs `vllm serve`, and programs under torchrun."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx
import torch

from tests.engines import models, serving
from tests.engines.serving import ROOT

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


@contextmanager
def running(*words, **options):
    env = os.environ | serving.ENVIRONMENT | {"VLLM_SERVER_DEV_MODE": "1"}
    env["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0" if "torch.distributed.run" in words else "1"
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


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def listening(port, *words):
    """An HTTP client of the server that `words` start. Its `process` is the server's."""
    url = f"http://127.0.0.1:{port}"
    # A server closes the connection after an error, without saying so.
    client = httpx.Client(
        base_url=url, timeout=60, trust_env=False, headers={"Connection": "close"}
    )
    with running(*words) as client.process, client:
        while not is_up(client):
            assert client.process.poll() is None
            time.sleep(0.5)
        yield client


def vllm_server(folder, **options):
    options = {"host": "127.0.0.1", "port": free_port(), "dtype": "float32", **options}
    words = ["-m", "vllm.entrypoints.cli.main", "serve", folder, *flags(serving.OPTIONS | options)]
    return listening(options["port"], *words)


def complete(client, **headers):
    asked = {"prompt": models.PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 1}
    asked["return_tokens_as_token_ids"] = True
    return client.post("/v1/completions", json=asked, headers=headers)


def assert_server_has(client, model, **headers):
    logprobs = complete(client, **headers).raise_for_status().json()["choices"][0]["logprobs"]
    best = models.next_token(model).max(0)
    assert logprobs["tokens"] == [f"token_id:{best.indices}"]
    torch.testing.assert_close(logprobs["token_logprobs"], [best.values.item()], rtol=0, atol=1e-3)


def output_of(*words, timeout=380):
    """What a program prints, on two ranks."""
    with running(*TORCHRUN, *words, stdout=subprocess.PIPE, text=True) as program:
        output = program.communicate(timeout=timeout)[0]
    print(output)
    assert program.returncode == 0
    return output
