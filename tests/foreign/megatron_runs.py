"""Writes checkpoints of the real megatron-core's GPT models, on CPU ranks."""

import contextlib

import torch
import torch.distributed as dist

SIZES = {
    "num_layers": 2,
    "hidden_size": 32,
    "ffn_hidden_size": 48,
    "num_attention_heads": 8,
    "num_query_groups": 2,
    "kv_channels": 4,
}
KINDS = {
    "llama": {},
    "qwen2": {"add_qkv_bias": True},
    "qwen3": {"qk_layernorm": True},
    "mixtral": {"num_moe_experts": 4, "moe_router_topk": 2, "moe_ffn_hidden_size": 48},
}
VOCABULARY = 64
TOKENS = torch.tensor([[5, 1, 40, 7, 7, 59]])


def new_model(kind, is_tied):
    torch.cuda.current_device, torch.cuda.synchronize = lambda: "cpu", lambda *_: None
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe import moe_utils

    moe_utils.te_general_gemm = None  # undefined without TransformerEngine

    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel(dist.get_world_size())
    config = TransformerConfig(
        **SIZES | KINDS[kind],
        tensor_model_parallel_size=dist.get_world_size(),
        use_cpu_initialization=True,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        init_method_std=0.2,
    )
    spec = get_gpt_layer_local_spec(
        config.num_moe_experts, qk_layernorm=config.qk_layernorm, normalization="RMSNorm"
    )
    torch.manual_seed(0)
    return GPTModel(
        config,
        spec,
        VOCABULARY,
        16,
        parallel_output=False,
        position_embedding_type="rope",
        share_embeddings_and_output_weights=is_tied,
    ).eval()


def save(rank, folder, kind, is_tied=False):
    """Returns the model's logits for TOKENS."""
    from megatron.core import dist_checkpointing, tensor_parallel

    model = new_model(kind, is_tied)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            torch.manual_seed(len(name) + rank * ("qkv.bias" in name))
            parameter.data += torch.randn_like(parameter) / 4
    state = {"model": model.sharded_state_dict(), "iteration": 7}
    dist_checkpointing.save(state, str(folder))
    future = torch.ones(1, 1, 6, 6).triu(1).bool()  # the mask that it would make is on CUDA
    tensor_parallel.get_cuda_rng_tracker().fork = contextlib.nullcontext  # for dropout
    with torch.no_grad():
        return model(TOKENS, torch.arange(6)[None], future).tolist()
