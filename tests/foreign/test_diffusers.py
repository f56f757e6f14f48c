"""Models of the real diffusers, against its own `from_pretrained` and `save_pretrained`."""

import json

import diffusers
import pytest
import safetensors.torch
import torch

import anyshard as ash
from tests.foreign.test_deepspeed import command
from tests.support.jobs import Job

WEIGHTS = "diffusion_pytorch_model.safetensors"


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=8,
        attention_head_dim=2,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )
    return model, (torch.randn(1, 4, 8, 8), 3, torch.randn(1, 5, 8))


def vae():
    model = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    return model, (torch.randn(1, 3, 8, 8),)


def wan():
    """It computes buffers as it is built, and keeps some weights in float32."""
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 32, "text_dim": 8}
    model = diffusers.WanTransformer3DModel(**sizes, num_layers=2, rope_max_seq_len=32)
    return model, (torch.randn(1, 16, 2, 4, 4), torch.tensor([3]), torch.randn(1, 5, 8))


def dit():
    model = diffusers.DiTTransformer2DModel(2, 4, num_layers=2, sample_size=8, norm_num_groups=4)
    return model, (torch.randn(1, 4, 8, 8), torch.tensor([3]), torch.tensor([1]))


def seeded(make):
    torch.manual_seed(0)
    model, inputs = make()
    return model.eval(), inputs


@pytest.fixture(scope="module")
def job():
    with Job(2) as job:
        yield job


def same_files(ours, theirs):
    assert {file.name for file in ours.iterdir()} == {"config.json", WEIGHTS}
    configs = [json.loads((folder / "config.json").read_text()) for folder in (ours, theirs)]
    assert configs[0] | {"_name_or_path": 0} == configs[1] | {"_name_or_path": 0}
    found, expected = (safetensors.torch.load_file(each / WEIGHTS) for each in (ours, theirs))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def load_train_export(rank, make, folder):
    dense, inputs = seeded(make)
    model = ash.from_pretrained(folder / "theirs")
    assert isinstance(model, type(dense)) and not model.training
    assert all(isinstance(each, ash.ShardedTensor) for each in model.parameters())
    outputs = [each(*inputs).sample for each in (model, dense)]
    torch.testing.assert_close(*outputs)
    for output in outputs:
        output.square().mean().backward()
    for ours, theirs in zip(model.parameters(), dense.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad)
    ash.export(model, folder / "ours")
    ash.export(model, folder / "in-parts", max_shard_size=2000)


@pytest.mark.parametrize("make", [unet, vae, wan, dit])
def test_a_model_loads_into_shards_trains_and_is_exported(job, tmp_path, make):
    dense, _ = seeded(make)
    dense.save_pretrained(tmp_path / "theirs")
    job.run(load_train_export, make, tmp_path)
    same_files(tmp_path / "ours", tmp_path / "theirs")
    again = type(dense).from_pretrained(tmp_path / "in-parts")
    torch.testing.assert_close(again.state_dict(), dense.state_dict(), atol=0, rtol=0)


def in_bfloat16(rank, folder):
    dense = diffusers.WanTransformer3DModel.from_pretrained(
        folder / "full", torch_dtype=torch.bfloat16
    )
    model = ash.from_pretrained(folder / "full", dtype=torch.bfloat16)
    inputs = [each.bfloat16() if each.is_floating_point() else each for each in seeded(wan)[1]]
    with torch.no_grad():
        assert torch.equal(model(*inputs).sample, dense(*inputs).sample)
    assert torch.get_default_dtype() == torch.float32
    ash.export(ash.from_pretrained(folder / "full"), folder / "ours", dtype=torch.bfloat16)
    if rank == 0:
        dense.save_pretrained(folder / "theirs")


def test_what_diffusers_keeps_in_float32_stays_so(job, tmp_path):
    seeded(wan)[0].save_pretrained(tmp_path / "full")
    job.run(in_bfloat16, tmp_path)
    same_files(tmp_path / "ours", tmp_path / "theirs")
    arguments = tmp_path / "full", tmp_path / "cast", "--to", "huggingface", "--dtype", "bf16"
    assert (done := command("convert", *arguments)).returncode == 0, done.stderr
    same_files(tmp_path / "cast", tmp_path / "theirs")


def from_a_pipeline(rank, folder):
    dense, (image,) = seeded(vae)
    with pytest.raises(ash.CheckpointError, match="pipeline, which has several models: unet, vae"):
        ash.from_pretrained(folder)
    model = ash.from_pretrained(folder, subfolder="vae")
    with torch.no_grad():
        codes = [each.encode(image).latent_dist.mean for each in (model, dense)]
        torch.testing.assert_close(*codes)
        torch.testing.assert_close(model.decode(codes[0]).sample, dense.decode(codes[0]).sample)


def test_an_old_autoencoder_in_a_pipelines_folder(job, tmp_path):
    dense, _ = seeded(vae)
    dense.save_config(tmp_path / "vae")
    state = dense.state_dict()
    for new, old in {
        "to_q": "query",
        "to_k": "key",
        "to_v": "value",
        "to_out.0": "proj_attn",
    }.items():
        state = {key.replace(new, old): tensor for key, tensor in state.items()}
    torch.save(state, tmp_path / "vae/diffusion_pytorch_model.bin")
    parts = {name: ["diffusers", "Something"] for name in ("scheduler", "unet", "vae")}
    (tmp_path / "model_index.json").write_text(json.dumps({"_class_name": "Pipeline", **parts}))
    job.run(from_a_pipeline, tmp_path)
