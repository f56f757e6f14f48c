"""Checkpoints that the real megatron-core writes, against the logits of the model that saved."""

import argparse
import json
import shutil

import pytest
import torch
import transformers

import anyshard as ash
from tests.foreign import megatron_runs as runs
from tests.foreign.test_deepspeed import command
from tests.support.jobs import Job


@pytest.fixture(scope="module")
def job():
    with Job(2) as job:
        yield job


@pytest.fixture(scope="module")
def saved(job, tmp_path_factory):
    """Gives the folder and the logits of a model with a tensor parallelism of 2."""
    made = {}

    def run(kind, is_tied=False):
        if (kind, is_tied) not in made:
            folder = tmp_path_factory.mktemp(kind)
            made[kind, is_tied] = folder, torch.tensor(job.run(runs.save, folder, kind, is_tied)[0])
        return made[kind, is_tied]

    return run


def config_of(kind, is_tied=False, **changes):
    settings = {
        "vocab_size": runs.VOCABULARY - 4,  # Megatron pads it
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 4,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": is_tied,
    }
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2} if kind == "mixtral" else {}
    return transformers.AutoConfig.for_model(kind, **settings | experts | changes)


def assert_same_logits(model, expected):
    with torch.no_grad():
        found = model.eval()(runs.TOKENS).logits
    torch.testing.assert_close(found, expected[..., :-4], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "is_tied"), [*((kind, False) for kind in runs.KINDS), ("qwen3", True)]
)
def test_a_converted_model_gives_megatrons_logits(saved, tmp_path, kind, is_tied):
    folder, expected = saved(kind, is_tied)
    config_of(kind, is_tied).save_pretrained(tmp_path / "config")
    arguments = "--to", "huggingface", "--config", tmp_path / "config"
    done = command("convert", folder, tmp_path / "model", *arguments)
    assert done.returncode == 0, done.stderr
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", output_loading_info=True
    )
    assert not any(report.values())
    assert_same_logits(model, expected)


def load_into_shards(rank, folder, kind, expected):
    model = transformers.AutoModelForCausalLM.from_config(config_of(kind))
    ash.load(folder, into=ash.fully_shard(model))
    assert_same_logits(model, expected)


@pytest.mark.parametrize("kind", ["qwen2", "mixtral"])
def test_a_sharded_model_loads_it_with_no_rules(job, saved, kind):
    folder, expected = saved(kind)
    job.run(load_into_shards, folder, kind, expected)


def as_a_training_run(folder, root, **arguments):
    """Megatron-LM's own scripts add a tracker, and their arguments."""
    shutil.copytree(folder, step := root / "iter_0000007")
    (root / "latest_checkpointed_iteration.txt").write_text("7\n")
    heads = {"num_attention_heads": 8, "group_query_attention": True, "num_query_groups": 2}
    args = argparse.Namespace(**heads | arguments, params_dtype=torch.float32)
    torch.save(torch.load(step / "common.pt") | {"args": args}, step / "common.pt")
    return root


def test_a_runs_values_are_read_and_its_arguments_say_how_to_split(saved, tmp_path):
    folder, expected = saved("llama")
    run = as_a_training_run(folder, tmp_path / "run")
    loaded = ash.load(run)
    assert (loaded["iteration"], loaded["args"]["num_query_groups"]) == (7, 2)
    assert command("verify", run).returncode == 0
    done = command("convert", run, tmp_path / "model", "--to", "huggingface")
    assert done.returncode == 0, done.stderr
    config_of("llama", vocab_size=runs.VOCABULARY).save_pretrained(tmp_path / "model")
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(model(runs.TOKENS).logits, expected, atol=1e-4, rtol=1e-4)


def test_a_run_of_verl_is_opened_at_any_level(saved, tmp_path):
    folder, expected = saved("llama")
    shutil.copytree(folder, (actor := tmp_path / "global_step_7/actor") / "dist_ckpt")
    config_of("llama", architectures=["LlamaForCausalLM"]).save_pretrained(actor / "huggingface")
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("7")
    for level in (actor, actor.parent, tmp_path):
        assert_same_logits(ash.from_pretrained(level), expected)


def test_what_would_give_another_model_is_refused(saved, tmp_path):
    folder, _ = saved("llama")
    done = command("convert", folder, tmp_path / "model", "--to", "huggingface")
    assert done.returncode and "--config" in done.stderr

    other = transformers.LlamaForCausalLM(
        config_of("llama", num_attention_heads=4, num_key_value_heads=1, head_dim=8)
    )
    with pytest.raises(ValueError, match="8 heads in 2 groups"):
        ash.load(as_a_training_run(folder, tmp_path / "a"), into=other)
    with pytest.raises(ValueError, match="of 'gemma'"):
        ash.load(folder, into=transformers.GemmaForCausalLM(config_of("gemma")))
    model = transformers.LlamaForCausalLM(config_of("llama"))
    with pytest.raises(ash.CheckpointError, match="rotary_interleaved"):
        ash.load(as_a_training_run(folder, tmp_path / "b", rotary_interleaved=True), into=model)

    step = as_a_training_run(folder, tmp_path / "c") / "iter_0000007"
    (step / "__1_0.distcp").unlink()
    with pytest.raises(ash.CheckpointError, match=r"__1_0\.distcp"):
        ash.load(step, into=model)
    (step / "metadata.json").write_text(json.dumps({"sharded_backend": "zarr"}))
    with pytest.raises(ash.CheckpointError, match="'zarr'"):
        ash.load(step, into=model)
