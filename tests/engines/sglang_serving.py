"""Runs SGLang on a CPU, in a process of its own."""

from contextlib import contextmanager
from importlib import import_module

import anyshard as ash
from anyshard.integrations.sglang import update_weights
from tests.engines import models, serving
from tests.support.jobs import Job

OPTIONS = {
    "device": "cpu",
    "dtype": "float32",
    "host": "127.0.0.1",
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "skip_tokenizer_init": True,
    "max_total_tokens": 1024,
    "disable_overlap_schedule": True,
    "mem_fraction_static": 0.5,
}


def _start(rank, folder, options):
    import_module("tests.engines.site.sitecustomize")
    from sglang.srt.entrypoints.engine import Engine

    serving._running["llm"] = Engine(model_path=str(folder), **(OPTIONS | options))


def _stop(rank):
    if "llm" in serving._running:
        serving._running.pop("llm").shutdown()


@contextmanager
def engine(folder, lingers=False, **options):
    cores = "0|1" if options.get("tp_size") == 2 else "0"
    env = serving.ENVIRONMENT | {"SGLANG_CPU_OMP_THREADS_BIND": cores}
    if lingers:
        env["TEST_SGLANG_LINGERS"] = "1"
    with Job(1, backend=None, env=env) as job:
        try:
            job.start(_start, folder, options)
            job.finish(timeout=240)
            yield serving.Engine(job)
        finally:
            job.start(_stop)
            job.finish(timeout=30, may_die=True)


def connect(engine, address, **info):
    update_weights(engine, init_info={"address": address, **info})


def update(engine, **info):
    return update_weights(engine, update_info=info)


def commit(engine):
    return update_weights(engine, commit=True)


def served(engine):
    """As `models.served`."""
    tokens = list(range(models.SIZES["vocab_size"]))
    sampling = {"max_new_tokens": 1, "temperature": 0}
    asked = {"input_ids": models.PROMPT, "return_logprob": True, "token_ids_logprob": tokens}
    try:
        found = engine.generate(sampling_params=sampling, **asked)["meta_info"]
    except Exception as error:
        raise ash.AnyshardError(repr(error)) from None
    if found["finish_reason"]["type"] == "abort":
        raise ash.AnyshardError(found["finish_reason"]["message"])
    return [each[0] for each in found["output_token_ids_logprobs"][0]], found["cached_tokens"]
