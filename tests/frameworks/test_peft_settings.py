"""An adapter means the same after a load or a publication, or that is an error."""

import peft
import pytest
import torch
from bitsandbytes.nn import Linear4bit

import anyshard as ash
from anyshard.rules import Rename
from tests.frameworks.test_peft_export import LLAMA, TOKENS, adapted
from tests.support.engines import ends
from tests.support.hub_models import tiny


def lora(**settings):
    return peft.get_peft_model(tiny(LLAMA), peft.LoraConfig(r=2, **settings)).eval()


@pytest.mark.parametrize(
    "saved, live",
    [
        ({"init_lora_weights": "pissa"}, {}),
        ({"init_lora_weights": "olora"}, {}),
        ({}, {"init_lora_weights": "pissa"}),
        ({"alpha_pattern": {"q_proj": 3}}, {}),
        ({"alora_invocation_tokens": [4], "task_type": "CAUSAL_LM"}, {}),
        ({"trainable_token_indices": [1]}, {"trainable_token_indices": [2]}),
        ({"layer_replication": [[0, 1], [0, 2]]}, {"layer_replication": [[0, 2], [1, 2]]}),
    ],
)
def test_other_settings_are_refused_and_the_saved_ones_give_pefts_model(saved, live, tmp_path):
    for parameter in filter(lambda each: each.requires_grad, (model := lora(**saved)).parameters()):
        parameter.data += 0.1
    model.save_pretrained(tmp_path)
    with pytest.raises(ash.MismatchError, match=f"saved with {next(iter(saved or live))}="):
        ash.load(tmp_path, into=lora(**live))
    advised = peft.get_peft_model(tiny(LLAMA), peft.PeftConfig.from_pretrained(tmp_path)).eval()
    for target in (advised, lora(**saved, lora_dropout=0.3)):
        ash.load(tmp_path, into=target)
        wanted = peft.PeftModel.from_pretrained(tiny(LLAMA), tmp_path)
        torch.testing.assert_close(target(input_ids=TOKENS).logits, wanted(input_ids=TOKENS).logits)


def test_a_load_never_undoes_what_an_adapter_has_done_to_the_base(tmp_path):
    tiny(LLAMA).save_pretrained(tmp_path / "base")
    with pytest.raises(ash.MismatchError, match="Load the base model first"):
        ash.load(tmp_path / "base", into=lora(init_lora_weights="pissa"), strict=False)
    lora(init_lora_weights="gaussian").save_pretrained(tmp_path / "adapter")
    ash.load(tmp_path / "adapter", into=(model := lora(init_lora_weights=False)))
    model.merge_adapter()
    for name in ("base", "adapter"):
        with pytest.raises(ash.MismatchError, match="unmerge_adapter"):
            ash.load(tmp_path / name, into=model, strict=False)


@pytest.mark.parametrize("kind", ["lora", "ia3"])
def test_a_plain_engine_is_told_to_have_the_adapter_merged(kind):
    engine = tiny(LLAMA)
    own = dict(engine.named_parameters())
    renames = [Rename("base_model.model.*", "*"), Rename("*.base_layer.*", "*.*")]

    def skipping(pairs):
        for name, weight in pairs:
            if name in own:
                own[name].data.copy_(weight)

    def raising(pairs):
        for name, weight in pairs:
            own[name].data.copy_(weight)

    with ends() as (pub, sub):
        pub.publish(adapted(kind))
        for loader in (None, skipping, raising):
            for options in ({}, {"rules": renames}, {"rules": renames, "strict": False}):
                with pytest.raises(ash.MismatchError, match="merge=True"):
                    sub.pull(engine, loader=loader, **options)
        sub.pull(adapted(kind, seed=2))


def test_a_merge_into_four_bit_weights_is_refused(tmp_path):
    base = torch.nn.Sequential(Linear4bit(64, 8, bias=False)).to("cpu")
    base.is_loaded_in_4bit = True
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["0"]))
    with pytest.raises(ValueError, match="cannot merge into the 4-bit weights"):
        ash.export(model, tmp_path, merge=True)
