"""Tiny models of transformers."""

import torch
import torch.distributed as dist
import transformers
from torch import nn

import anyshard as ash

TEXT = {
    "vocab_size": 41,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


DECODER = {**TEXT, "num_key_value_heads": 2}


EXPERTS = {**DECODER, "num_experts_per_tok": 2, "moe_intermediate_size": 6}


VISION = {k: v for k, v in TEXT.items() if "token" not in k and k != "vocab_size"}


WHISPER = {
    **{f"{side}_{k}": 2 for side in ("encoder", "decoder") for k in ("layers", "attention_heads")},
    **{k: v for k, v in TEXT.items() if "token" in k or k == "vocab_size"},
    **{"d_model": 16, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "decoder_start_token_id": 1},
}


ARCHITECTURES = {
    "LlamaForCausalLM": {**DECODER, "tie_word_embeddings": True},
    "GPT2LMHeadModel": {k: v for k, v in TEXT.items() if k != "intermediate_size"},
    "GPTNeoXForCausalLM": TEXT,
    "BertForMaskedLM": TEXT,
    "NomicBertModel": TEXT,
    "T5ForConditionalGeneration": {"vocab_size": 41, "d_model": 16, "d_ff": 8, "num_layers": 2},
    "WhisperForConditionalGeneration": WHISPER,
    "MambaForCausalLM": {"vocab_size": 41, "hidden_size": 16, "num_hidden_layers": 2},
    "Mamba2ForCausalLM": {**TEXT, "num_heads": 2, "head_dim": 16, "n_groups": 1},
    "ViTForImageClassification": VISION,
    "Dinov2Model": {k: v for k, v in VISION.items() if k != "intermediate_size"},
    "ResNetModel": {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [1, 1]},
    "LlavaForConditionalGeneration": {
        "text_config": {**DECODER, "model_type": "llama"},
        "vision_config": {**VISION, "model_type": "clip_vision_model"},
    },
    "MixtralForCausalLM": {**DECODER, "num_local_experts": 11},
    "PhimoeForCausalLM": {**DECODER, "num_local_experts": 3},
    "GraniteMoeForCausalLM": {**DECODER, "num_local_experts": 3},
    "GptOssForCausalLM": {**DECODER, "num_local_experts": 4, "head_dim": 8},
    "OlmoeForCausalLM": {**DECODER, "num_experts": 8},
    "Qwen2MoeForCausalLM": {**EXPERTS, "num_experts": 3, "shared_expert_intermediate_size": 4},
    "Qwen3MoeForCausalLM": {**EXPERTS, "num_experts": 5},
    "DeepseekV3ForCausalLM": {
        **EXPERTS,
        **{"n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1},
        **{"kv_lora_rank": 4, "q_lora_rank": 4},
    },
}


def tiny(name, **changes):
    """With every value different, which an initialiser's ones and zeros are not."""
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**{**ARCHITECTURES.get(name, TEXT), **changes})).eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter.detach())
    return model


def on_first(rank, function, *args, **kwargs):
    if rank == 0:
        function(*args, **kwargs)
    dist.barrier()


def assert_same_model(ours, theirs):
    found = ash.full_state_dict(ours, rank=None)
    torch.testing.assert_close(found, dict(theirs.state_dict()), rtol=0, atol=0)
    buffers = [{k: b.cpu() for k, b in model.named_buffers()} for model in (ours, theirs)]
    torch.testing.assert_close(*buffers, rtol=0, atol=0)
