"""`publish(merge=True)` and `as_exported`, against PEFT's merge and transformers' own files."""

import copy
from unittest import mock

import peft
import pytest
import torch
from safetensors.torch import load_file

import anyshard as ash
from anyshard.rules import Quantize
from anyshard.runtime.module_private import bare_copy
from anyshard.state import peft_models, transfer_program
from tests.frameworks.test_peft_export import ADAPTERS, AUTO, LLAMA, adapted, sharded
from tests.support.engines import ends
from tests.support.hub_models import assert_same_model, on_first, tiny
from tests.support.jobs import on_ranks


@pytest.mark.parametrize("kind", ADAPTERS)
@on_ranks(2, transports=AUTO)
def test_a_merged_publication_serves_the_adapted_model(rank, kind):
    trainer, wanted = sharded(adapted(kind)), adapted(kind).merge_and_unload().state_dict()
    if kind == "tied":  # PEFT adds both adapters to the one tensor, which the model doesn't
        wanted = peft_models.merged(bare_copy(adapted(kind))).state_dict()
    with (
        ends() as (pub, sub),
        mock.patch.object(peft_models, "_merge", wraps=peft_models._merge) as whole,
    ):
        for cap in (1 << 20, 4096):
            engine = {"policy": {key: torch.zeros_like(each) for key, each in wanted.items()}}
            pub.publish({"policy": trainer}, merge=True)
            sub.pull(engine, verify=True, max_buffer_bytes=cap)
            torch.testing.assert_close(engine["policy"], dict(wanted))
        assert sub.describe().shapes == {f"policy.{k}": tuple(t.shape) for k, t in wanted.items()}
        assert whole.called == (kind == "ia3")
        with pytest.raises(ValueError, match="needs a PEFT model"):
            pub.publish(tiny(LLAMA), merge=True)
        with pytest.raises(ash.MismatchError):
            pub.publish(trainer, merge=bool(rank))
    assert_same_model(trainer, adapted(kind))


@on_ranks(2, transports=AUTO)
def test_disabled_adapters_are_not_merged(rank, tmp_path):
    trainer = sharded(adapted("lora"))
    with ends() as (pub, _):
        with trainer.disable_adapter():
            with pytest.raises(ValueError, match="adapters are disabled"):
                pub.publish(trainer, merge=True)
            with pytest.raises(ValueError, match="adapters are disabled"):
                ash.export(trainer, tmp_path, merge=True)
        pub.publish(trainer, merge=True)


def test_an_adapter_that_a_merged_one_hides_is_not_merged(tmp_path):
    model = two_adapters()
    model.base_model.set_adapter(["default", "other"])
    model.merge_adapter(["default"])
    with pytest.raises(ValueError, match="unmerge_adapter"):
        ash.export(model, tmp_path, merge=True)


def two_adapters():
    model = adapted("lora").bfloat16()
    torch.manual_seed(5)
    model.add_adapter("other", peft.LoraConfig(r=2, use_rslora=True, init_lora_weights=False))
    model.base_model.set_adapter(["default", "other"])
    return model.bfloat16()


@on_ranks(2, transports=AUTO)
def test_the_merge_is_rounded_once_and_follows_the_adapters_settings(rank):
    trainer, plain = sharded(two_adapters()), two_adapters()
    with ends() as (pub, sub):
        for scale in (1, 3):
            for model in (trainer, plain):
                model.base_model.model.model.layers[0].self_attn.q_proj.scale_layer(scale)
            wanted = copy.deepcopy(plain).float().merge_and_unload().bfloat16().state_dict()
            pub.publish(trainer, merge=True)
            found = dict(sub.stream())
            assert all((found[key] != each).float().mean() < 0.01 for key, each in wanted.items())
            torch.testing.assert_close(found, dict(wanted))


@on_ranks(2, transports=AUTO)
def test_a_merge_composes_with_quantising_deltas_and_verifying(rank):
    trainer = sharded(adapted("lora"))
    rule = Quantize("*_proj.weight", "*_proj.scale", block=(4, 4), dtype=torch.float8_e4m3fn)
    with ends() as (pub, sub):
        pub.publish(trainer, merge=True)
        merged = dict(sub.stream())
        pub.publish(merged)
        wanted = dict(sub.stream(rules=[rule]))
        engine = {key: torch.zeros_like(each) for key, each in wanted.items()}
        received = []
        for _ in range(2):
            pub.publish(trainer, merge=True)
            before = sub.bytes_received
            sub.pull(engine, rules=[rule], delta=True, verify=True)
            received.append(sub.bytes_received - before)
            assert ash.fingerprint(engine) == ash.fingerprint(wanted)
        assert received[1] < received[0] / 10


@on_ranks(2, transports=AUTO)
def test_a_merge_stays_within_the_cap(rank):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.Linear(1024, 1024))
    config = peft.LoraConfig(r=64, target_modules=["0", "1"], init_lora_weights=False)
    model, cap = peft.get_peft_model(layers, config), 1 << 20
    wanted = copy.deepcopy(model).merge_and_unload().state_dict()
    engine = {key: torch.zeros_like(each) for key, each in wanted.items()}
    ash.fully_shard(model)
    with (
        ends() as (pub, sub),
        mock.patch.object(transfer_program, "compute", wraps=transfer_program.compute) as cells,
    ):
        with pub.serving(model, merge=True):
            sub.pull(engine, max_buffer_bytes=cap)
        assert max(sum(t.nbytes for t in call.args[2]) for call in cells.call_args_list) < cap / 4
    torch.testing.assert_close(engine, dict(wanted))


@pytest.mark.parametrize("merge", [False, True])
@on_ranks(2, transports=AUTO)
def test_as_exported_gives_what_save_pretrained_writes(rank, merge, tmp_path):
    make = (lambda: adapted("experts")) if merge else (lambda: tiny("MixtralForCausalLM"))
    plain = make().merge_and_unload() if merge else make()
    on_first(rank, lambda: plain.save_pretrained(tmp_path))
    wanted, trainer = load_file(tmp_path / "model.safetensors"), sharded(make())
    assert wanted.keys() != plain.state_dict().keys()
    with ends() as (pub, sub):
        pub.publish(ash.as_exported(trainer), merge=merge)
        torch.testing.assert_close(dict(sub.stream(verify=True, max_buffer_bytes=8192)), wanted)
