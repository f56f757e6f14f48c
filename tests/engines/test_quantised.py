"""vLLM's own float8 methods, which transpose and requantise what they load."""

import pytest
import torch

import anyshard as ash
from anyshard.rules import Quantize
from tests.engines import models, serving
from tests.engines.models import served
from tests.engines.serving import connect, update
from tests.engines.test_vllm import TINY, parameters

RULE = Quantize("*_proj.weight", "*_proj.weight_scale", dtype=torch.float8_e4m3fn)


def save(model, folder, is_quantised):
    config = model.config.to_dict() | {"architectures": [type(model).__name__]}
    if is_quantised:
        config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    ash.export(model.state_dict(), folder, rules=[RULE] * is_quantised, config=config)
    return str(folder)


def reload(llm, folder):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
    llm.reset_prefix_cache()


@pytest.mark.parametrize("on_the_way", [True, False], ids=["by a rule", "by vLLM"])
def test_an_update_gives_what_vllms_own_reload_does(on_the_way, tmp_path):
    first = save(models.model("llama", 0).bfloat16(), tmp_path / "0", on_the_way)
    options = TINY | {"dtype": "bfloat16", "quantization": "fp8"}
    with serving.engine(first, **options) as engine, ash.Publisher("tcp://127.0.0.1:0") as pub:
        places, at_first = engine(parameters), engine(served)[0]
        engine(connect, pub.address, rules=[RULE.to_data()] * on_the_way)
        for seed, info in [(1, {}), (2, {"stage": True, "delta": True})]:
            pub.publish(model := models.model("llama", seed).bfloat16())
            (received,) = engine(update, **info)
            assert received < (0.6 if on_the_way else 1.01) * model.num_parameters() * 2
            assert engine(parameters) == places
            updated = engine(served)[0]
            engine(reload, save(model, tmp_path / str(seed), on_the_way))
            assert updated == engine(served)[0] != at_first
