"""Models of transformers, against its own `from_pretrained` and `save_pretrained`."""

import json
import os
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import conversion_mapping, core_model_loading

import anyshard as ash
from anyshard.formats import hub, safetensors
from anyshard.formats.detect import open_checkpoint
from anyshard.rules import Fuse, Ignore, Rename, Stack
from anyshard.runtime import memory
from tests.support.hub_models import (
    ARCHITECTURES,
    DECODER,
    VISION,
    assert_same_model,
    on_first,
    tiny,
)
from tests.support.jobs import DEVICE, on_devices, on_ranks
from tests.support.reads import bytes_read
from tests.support.tensors import ramp, world_mesh

AUTO = ("auto",)
VISION |= {"image_size": 8, "patch_size": 4}


def blank(model, to=torch.float32, **changes):
    config = type(model.config).from_dict({**model.config.to_dict(), **changes})
    with torch.device("meta"):
        return type(model)._from_config(config, dtype=to).eval()


def assert_same_folder(ours, theirs):
    assert sorted(os.listdir(ours)) == sorted(os.listdir(theirs))
    for file in theirs.glob("*.json"):
        assert json.loads((ours / file.name).read_text()) == json.loads(file.read_text())
    for file in theirs.glob("*.safetensors"):
        torch.testing.assert_close(load_file(ours / file.name), load_file(file), rtol=0, atol=0)


def round_trip(rank, model, folder, **options):
    on_first(rank, model.save_pretrained, folder / "theirs")
    expected = type(model).from_pretrained(folder / "theirs")
    loaded = ash.from_pretrained(folder / "theirs", **options)
    assert isinstance(loaded, ash.FSDPModule) and not loaded.training
    assert_same_model(loaded, expected)
    on_first(rank, expected.save_pretrained, folder / "again")
    ash.export(loaded, folder / "ours")
    assert_same_folder(folder / "ours", folder / "again")
    ash.export(model, folder / "fresh")
    assert_same_folder(folder / "fresh", folder / "theirs")
    ash.load(folder / "ours", into=(plain := blank(model)))
    assert_same_model(plain, expected)
    return loaded


@pytest.mark.parametrize("name", ARCHITECTURES)
@on_ranks(2, transports=AUTO)
def test_a_round_trip_gives_what_transformers_gives(rank, name, tmp_path):
    round_trip(rank, tiny(name), tmp_path)


@pytest.mark.parametrize("as_dtensor", [False, True])
@on_devices(3, transports=("c10d",))
def test_experts_in_any_sharding_load_and_run(rank, as_dtensor, tmp_path):
    model, tokens = tiny("MixtralForCausalLM"), torch.arange(3, 9)[None]
    options = {"shard_placement_fn": lambda p: ash.Shard(p.ndim - 1), "as_dtensor": as_dtensor}
    loaded = round_trip(rank, model, tmp_path, **options)
    assert loaded.device.type == DEVICE
    if DEVICE == "cpu":
        torch.testing.assert_close(loaded(tokens).logits, model(tokens).logits)


@on_ranks(2, transports=AUTO)
def test_no_rank_reads_or_holds_a_whole_layer_of_experts(rank, tmp_path):
    model = tiny("MixtralForCausalLM", num_local_experts=8, intermediate_size=4096)
    on_first(rank, model.save_pretrained, tmp_path / "theirs")
    ash.from_pretrained(tmp_path / "theirs")  # so that everything is imported
    before, size = bytes_read(), os.path.getsize(tmp_path / "theirs/model.safetensors")
    with mock.patch.object(memory, "empty", wraps=memory.empty) as made:
        loaded = ash.from_pretrained(tmp_path / "theirs", max_buffer_bytes=1 << 20)
        assert bytes_read() - before < 0.55 * size
        ash.export(loaded, tmp_path / "ours", max_buffer_bytes=1 << 20)
    real = [call.args for call in made.mock_calls if call.args[2].type != "meta"]
    share = sum(parameter.to_local().nbytes for parameter in loaded.parameters())
    assert (
        sum(torch.Size(shape).numel() * dtype.itemsize for shape, dtype, _ in real) < share + 2**20
    )
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")


class Doubling(core_model_loading.ConversionOps):
    """A conversion that no boxes can express."""

    def __init__(self, factor=2.0):
        self.factor = factor

    def convert(self, input_dict, target_patterns, **_):
        return {target_patterns[0]: next(iter(input_dict.values()))[0] * self.factor}

    @property
    def reverse_op(self):
        return Doubling(1 / self.factor)


def unusual_conversions(name):
    """They keep the names, so only the kind of file says whether they are due."""
    operations = {
        "q_proj.weight": core_model_loading.PermuteForRope(),
        "k_proj.weight": core_model_loading.Transpose(),
        "up_proj.weight": core_model_loading.Interleave(),
        "down_proj.weight": Doubling(),
    }
    table = [core_model_loading.WeightConverter(key, key, [op]) for key, op in operations.items()]
    return {"LlamaForCausalLM": table, "legacy": []}.get(name)


@on_ranks(2, transports=AUTO)
def test_conversions_that_reorder_or_compute(rank, tmp_path):
    model = tiny("LlamaForCausalLM")
    with mock.patch.object(
        conversion_mapping, "get_checkpoint_conversion_mapping", unusual_conversions
    ):
        loaded = round_trip(rank, model, tmp_path)
        assert_same_model(loaded, model)
        ash.save(loaded, tmp_path / "saved")
        ash.export(loaded.state_dict(), tmp_path / "dict")
        on_first(rank, torch.save, model.state_dict(), tmp_path / "m.pt")
        on_first(rank, export_as_the_first_release_did, model, tmp_path / "early.safetensors")
        for place in ("saved", "dict", "m.pt", "early.safetensors"):
            ash.load(tmp_path / place, into=(target := blank(model)))
            assert_same_model(target, model)


def export_as_the_first_release_did(model, file):
    state = model.state_dict()
    items = [safetensors.Item(key, "float32", tuple(t.shape)) for key, t in state.items()]
    data = b"".join(tensor.numpy().tobytes() for tensor in state.values())
    file.write_bytes(safetensors.header_of(items, alignment=64) + data)


def test_rules_of_ones_own_and_early_exports_keep_working(tmp_path):
    (model := tiny("MixtralForCausalLM")).save_pretrained(tmp_path / "theirs")
    rules = [
        Rename("*.block_sparse_moe.*", "*.mlp.*"),
        Fuse(["*.{e}.w1.weight", "*.{e}.w3.weight"], "*.{e}.both"),
        Stack("*.{e}.both", "*.gate_up_proj"),
        Stack("*.{e}.w2.weight", "*.down_proj"),
    ]
    export_as_the_first_release_did(model, tmp_path / "early.safetensors")
    for place, some in [("theirs", rules), ("theirs", rules[:3]), ("early.safetensors", None)]:
        ash.load(tmp_path / place, into=(target := blank(model)), rules=some)
        assert_same_model(target, model)
    ash.export(model, tmp_path / "ruled", rules=[Rename("model.*", "*")])
    assert "layers.0.mlp.experts.down_proj" in open_checkpoint(tmp_path / "ruled").tensors
    ash.export(model, tmp_path / "part", rules=[Ignore("lm_head.*")])
    keys = [set(open_checkpoint(tmp_path / name).tensors) for name in ("theirs", "part")]
    assert keys[0] ^ keys[1] == {"lm_head.weight"}


def test_heads_prefixes_and_legacy_names(tmp_path, caplog):
    tiny("BertForPreTraining").save_pretrained(tmp_path)
    state = load_file(file := tmp_path / "model.safetensors")
    state = {
        k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t
        for k, t in state.items()
    }
    save_file({**state, "bert.embeddings.position_ids": torch.arange(3)}, file)
    for name, unused in (("BertForMaskedLM", "pooler.dense.bias"), ("BertModel", "cls.")):
        expected = getattr(transformers, name).from_pretrained(tmp_path)
        loaded = ash.load(tmp_path, into=(target := blank(expected)))
        assert_same_model(target, expected)
        assert any(unused in key for key in loaded.unexpected) and "no use for" in caplog.text
        assert not any("position_ids" in key for key in loaded.unexpected)
    kind = transformers.BertForSequenceClassification
    with pytest.raises(ash.MismatchError, match=r"'classifier\.weight' is missing"):
        ash.load(tmp_path, into=blank(tiny(kind.__name__)))
    for given in (kind, transformers.AutoModelForSequenceClassification):
        model = ash.from_pretrained(tmp_path, given, config={"num_labels": 5}, dtype="bfloat16")
        weights = ash.full_state_dict(model)
        assert weights["classifier.weight"].shape == (5, 16) and "newly initialised" in caplog.text
        assert 0 < weights["classifier.weight"].abs().max() < 1
        assert weights["bert.pooler.dense.bias"].equal(state["bert.pooler.dense.bias"].bfloat16())


def test_what_would_make_another_model_is_refused(tmp_path):
    (model := tiny("LlamaForCausalLM", attention_bias=True)).save_pretrained(tmp_path)
    for changes, words in [
        ({"num_hidden_layers": 1}, r"layers\.1\..*is unexpected"),
        ({"attention_bias": False}, r"q_proj\.bias' is unexpected"),
        ({"vocab_size": 50}, r"has shape \(41, 16\)"),
    ]:
        with pytest.raises(ash.MismatchError, match=words):
            ash.load(tmp_path, into=(target := blank(model, **changes)))
        assert all(parameter.is_meta for parameter in target.parameters())
    state, key = load_file(file := tmp_path / "model.safetensors"), "model.layers.0.mlp.up_proj"
    state[f"{key}.weight"] = state[f"{key}.weight"].to(torch.float8_e4m3fn)
    save_file({**state, f"{key}.weight_scale_inv": ramp(1)}, file)
    with pytest.raises(ash.MismatchError, match="weight_scale_inv' is unexpected"):
        ash.load(tmp_path, into=blank(model))
    with pytest.raises(ash.MismatchError, match="is missing"):
        ash.from_pretrained(tmp_path, transformers.BertModel, config=tiny("BertModel").config)
    (model := tiny("MixtralForCausalLM")).save_pretrained(tmp_path)
    save_file({k: t for k, t in load_file(file).items() if ".experts.3.w1" not in k}, file)
    with pytest.raises(ash.MismatchError, match=r"cannot make .*gate_up_proj"):
        ash.load(tmp_path, into=blank(model))


@on_ranks(2, transports=AUTO)
def test_ties_hold_unless_the_file_has_two_values(rank, tmp_path):
    model, tokens = tiny("LlamaForCausalLM"), torch.arange(3, 9)[None]
    for shift in (0, 1):
        state = {**model.state_dict(), "lm_head.weight": model.lm_head.weight.detach() + shift}
        on_first(rank, model.save_pretrained, folder := tmp_path / str(shift))
        on_first(rank, save_file, state, folder / "model.safetensors")
        loaded, expected = ash.from_pretrained(folder), type(model).from_pretrained(folder)
        assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == (shift == 0)
        for each in (loaded, expected):
            each(tokens, labels=tokens).loss.backward()
        found = loaded.lm_head.weight.grad.full_tensor()
        torch.testing.assert_close(found, expected.lm_head.weight.grad)
        ash.export(loaded, folder / "ours")
        assert_same_model(type(model).from_pretrained(folder / "ours"), expected)


class Holder(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model


@on_ranks(2, transports=AUTO)
def test_wrapped_models_export_and_load_as_what_they_wrap(rank, tmp_path):
    from torch.distributed.algorithms._checkpoint import checkpoint_wrapper

    def checkpointed(model):
        model.model.layers[0] = checkpoint_wrapper.checkpoint_wrapper(model.model.layers[0])
        return model

    expected = tiny("MixtralForCausalLM")
    on_first(rank, expected.save_pretrained, tmp_path / "theirs")
    wrappers = [nn.parallel.DistributedDataParallel, torch.compile, Holder, checkpointed]
    for wrap in (*wrappers, lambda model: torch.compile(Holder(checkpointed(model)))):
        ash.export(wrap(tiny("MixtralForCausalLM")), tmp_path / "ours")
        assert_same_folder(tmp_path / "ours", tmp_path / "theirs")
        inner = type(expected)(expected.config)
        ash.load(tmp_path / "ours", into=wrap(inner))
        assert_same_model(inner, expected)
    ash.load(tmp_path / "ours", into={"policy": (inner := blank(expected))})
    assert_same_model(inner, expected)


@on_ranks(2, transports=AUTO)
def test_pipeline_stages_each_take_their_layers(rank, tmp_path):
    model = tiny("MixtralForCausalLM")
    on_first(rank, model.save_pretrained, tmp_path / "theirs")
    (stage := blank(model)).model.layers[1 - rank] = nn.Identity()
    assert not ash.load(tmp_path / "theirs", into=stage).unexpected
    assert_same_model(stage, model)
    ash.export(stage, tmp_path / "ours")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")


@on_ranks(2, transports=AUTO)
def test_the_last_stage_of_a_tied_model_gets_its_head(rank, tmp_path):
    on_first(rank, (model := tiny("LlamaForCausalLM")).save_pretrained, tmp_path)
    stage = blank(model)
    setattr(*((stage, "lm_head"), (stage.model, "embed_tokens"))[rank], nn.Identity())
    ash.load(tmp_path, into=stage)
    assert_same_model(stage, model)


def test_weights_never_go_to_a_model_that_was_not_meant(tmp_path):
    model = tiny("BertModel")
    save_file({f"model.{k}": t for k, t in model.state_dict().items()}, tmp_path / "m.safetensors")
    into = {"model": blank(model), "teacher": blank(model)}
    ash.load(tmp_path / "m.safetensors", into=into, strict=False)
    assert_same_model(into["model"], model)
    assert all(parameter.is_meta for parameter in into["teacher"].parameters())
    save_file(dict(model.pooler.state_dict(prefix="pooler.")), tmp_path / "head.safetensors")
    model.config.save_pretrained(tmp_path)
    (holder := Holder(blank(model))).pooler = blank(model).pooler
    ash.load(tmp_path / "head.safetensors", into=holder, strict=False)
    assert holder.model.pooler.dense.bias.is_meta and not holder.pooler.dense.bias.is_meta
    tiny("Qwen3ForCausalLM", **DECODER, head_dim=8).save_pretrained(tmp_path / "qwen")
    with pytest.raises(ash.MismatchError, match=r"q_norm\.weight' is unexpected"):
        ash.load(tmp_path / "qwen", into=blank(tiny("LlamaForCausalLM", tie_word_embeddings=False)))


def test_generation_settings_in_an_old_configuration(tmp_path):
    tiny("GPT2LMHeadModel").save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    (file := tmp_path / "config.json").write_text(
        file.read_text().replace("{", '{"num_beams": 4,', 1)
    )
    assert ash.from_pretrained(tmp_path).generation_config.num_beams == 4


def test_generation_settings_come_and_go_with_the_weights(tmp_path):
    model = tiny("WhisperForConditionalGeneration")
    model.generation_config = transformers.GenerationConfig(lang_to_id={"<|en|>": 3}, num_beams=4)
    model.save_pretrained(tmp_path / "theirs")
    ash.load(tmp_path / "theirs", into=(target := blank(model)))
    ash.export(target, tmp_path / "ours")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")
    (target := blank(model)).generation_config.max_length = 7
    ash.load(tmp_path / "theirs", into=target)
    assert target.generation_config.max_length == 7


def test_the_hub_is_asked_for_the_shards_that_the_index_names(tmp_path):
    names = [f"model.safetensors-0000{n}-of-00002.safetensors" for n in (1, 2)]
    (remote := tmp_path / "remote").mkdir()
    for key, name in zip("ab", names, strict=True):
        save_file({key: ramp(2)}, remote / name)
    index = {"weight_map": dict(zip("ab", names, strict=True))}
    (remote / "model.safetensors.index.json").write_text(json.dumps(index))
    (remote / "pytorch_model.bin").touch()

    def snapshot_download(repo, revision, allow_patterns):
        (cache := tmp_path / "commit").mkdir(exist_ok=True)
        for file in (file for pattern in allow_patterns for file in remote.glob(pattern)):
            (cache / file.name).write_bytes(file.read_bytes())
        return cache

    with mock.patch("huggingface_hub.snapshot_download", snapshot_download):
        assert ash.load("owner/name")["b"].tolist() == [1, 2]
    assert "pytorch_model.bin" not in os.listdir(tmp_path / "commit")


REAL = [
    "google-bert/bert-base-uncased",
    "distilbert/distilgpt2",
    "google-t5/t5-small",
    "google/flan-t5-small",
    "facebook/dinov2-small",
    "openai/whisper-tiny",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]


@pytest.mark.integration
@pytest.mark.timeout(400)
@pytest.mark.parametrize("repo", REAL)
@on_ranks(2, transports=AUTO)
def test_real_models_load_into_their_own_class_and_export(rank, repo, tmp_path):
    loaded = ash.from_pretrained(repo, mesh=world_mesh())
    kind = getattr(transformers, loaded.config.architectures[0])
    expected = kind.from_pretrained(hub.download(hub.HubId(repo)))
    assert_same_model(loaded, expected)
    ash.load(repo, into=(plain := blank(expected, to=expected.dtype)))
    assert_same_model(plain, expected)
    on_first(rank, expected.save_pretrained, tmp_path / "theirs")
    ash.export(loaded, tmp_path / "ours")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")


OWN_RULES = {
    "openai-community/gpt2": [Ignore("h.{n}.attn.bias"), Rename("*", "transformer.*")],
    "google-t5/t5-small": [Ignore("*.EncDecAttention.relative_attention_bias.weight")],
}


@pytest.mark.integration
@pytest.mark.timeout(400)
@pytest.mark.parametrize("repo", OWN_RULES)
@on_ranks(2, transports=AUTO)
def test_real_models_load_with_rules_that_they_do_not_need(rank, repo):
    folder = hub.download(hub.HubId(repo))
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    expected = kind.from_pretrained(folder)
    ash.load(repo, into=(model := blank(expected, to=expected.dtype)), rules=OWN_RULES[repo])
    assert_same_model(model, expected)
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    tokens = torch.arange(5, 11)[None]
    inputs = {"decoder_input_ids": tokens} if expected.config.is_encoder_decoder else {}
    with torch.no_grad():
        ours, theirs = (each.eval()(tokens, **inputs).logits for each in (model, expected))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
