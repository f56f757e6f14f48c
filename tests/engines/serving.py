"""Runs vLLM on a CPU, in a process of its own."""

import os
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from anyshard.integrations.engines.releases import release_of
from tests.support.jobs import Job

ROOT = Path(__file__).parents[2]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    **({"VLLM_USE_V2_MODEL_RUNNER": "0"} if release_of("vllm") < (0, 34) else {}),
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",  # or it would look for its own address by dialling a public one
    "DO_NOT_TRACK": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "src"), str(ROOT / "tests/engines/site")]),
}
OPTIONS = {
    "weight_transfer_config": {"backend": "anyshard"},
    "worker_extension_cls": "tests.engines.kernels.Worker",
    "compilation_config": {"custom_ops": ["none"]},
    "enforce_eager": True,
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.1,
    "max_model_len": 256,
    "max_num_batched_tokens": 512,
    "max_num_seqs": 32,
}

_running = {}


def _start(rank, folder, options):
    import_module("tests.engines.site.sitecustomize")
    from vllm import LLM

    _running["llm"] = LLM(str(folder), **(OPTIONS | options))


def _call(rank, function, *args, **kwargs):
    return function(_running["llm"], *args, **kwargs)


def _stop(rank):
    if "llm" in _running:
        _running.pop("llm").llm_engine.engine_core.shutdown()


class Engine:
    """`engine(function, ...)` calls `function(llm, ...)` in the engine's process."""

    def __init__(self, job):
        self._job = job

    def start(self, function, *args, **kwargs):
        self._job.start(_call, function, *args, **kwargs)

    def finish(self):
        return self._job.finish()[0]

    def __call__(self, function, *args, **kwargs):
        self.start(function, *args, **kwargs)
        return self.finish()


@contextmanager
def engine(folder, env=None, **options):
    with Job(1, backend=None, env=ENVIRONMENT | (env or {})) as job:
        try:
            job.start(_start, folder, options)
            job.finish(timeout=240)
            yield Engine(job)
        finally:
            job.start(_stop)
            job.finish(timeout=30, may_die=True)


def connect(llm, address, **info):
    llm.init_weight_transfer_engine({"init_info": {"address": address, **info}})


def update(llm, **info):
    """Returns the bytes that each worker received."""
    before = llm.collective_rpc("bytes_received")
    llm.start_weight_update()
    llm.update_weights({"update_info": info})
    llm.finish_weight_update()
    return [
        new - old for new, old in zip(llm.collective_rpc("bytes_received"), before, strict=True)
    ]
