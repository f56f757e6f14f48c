"""Mixtures of experts in vLLM, plain and in float8 blocks."""

import pytest

import anyshard as ash
from tests.engines import models, serving
from tests.engines.models import assert_serves
from tests.engines.serving import connect, update
from tests.engines.test_vllm import TINY, parameters
from tests.support.jobs import Job

kept = {}


def publish(rank, address, seed, has_lora):
    if not kept:
        kept["publisher"] = ash.Publisher(address)
    model = models.model("experts", seed)
    model = models.sharded(models.with_lora(model) if has_lora else model)
    kept["publisher"].publish(ash.as_exported(model), merge=has_lora, wait_for=1)


@pytest.mark.parametrize("is_float8", [False, True], ids=["plain", "float8"])
def test_two_workers_follow_a_sharded_mixture(is_float8, tmp_path, address):
    def as_served(seed, has_lora):
        model = models.model("experts", seed)
        model = models.with_lora(model).merge_and_unload() if has_lora else model
        if is_float8:
            return models.save_in_float8(model, tmp_path / str(seed))
        model.save_pretrained(tmp_path / str(seed))
        return model

    first, tolerance = as_served(0, False), 0.2 if is_float8 else 1e-3
    options = TINY | {"tensor_parallel_size": 2, "dtype": "bfloat16" if is_float8 else "float32"}
    with (
        serving.engine(tmp_path / "0", **options) as engine,
        Job(2) as trainer,
    ):
        assert_serves(engine, first, tolerance)
        places = engine(parameters)
        share = sum(size for _, size in places[0].values())
        engine(connect, address, quantize=True)
        for seed, has_lora, info in [(1, False, {}), (2, True, {"verify": True}), (3, False, {})]:
            if seed == 3:
                engine(connect, address, quantize=True, whole=True)
            trainer.start(publish, address, seed, has_lora)
            received = engine(update, **info)
            trainer.finish()
            assert seed == 3 or max(received) <= 1.05 * share
            assert_serves(engine, as_served(seed, has_lora), tolerance)
        assert engine(parameters) == places
