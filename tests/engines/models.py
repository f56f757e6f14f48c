"""Tiny models for vLLM, and the log-probabilities that transformers gives them."""

import json

import peft
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    PreTrainedTokenizerFast,
    Qwen2Config,
    Qwen3MoeConfig,
)

import anyshard as ash
from anyshard.rules import Dequantize, Quantize

PROMPT = [(7 * index) % 290 + 3 for index in range(200)]  # more than a block of the prefix cache
SIZES = {
    "vocab_size": 301,  # which vLLM pads
    "hidden_size": 128,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,  # which two workers both hold
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
}
CONFIGS = {
    "llama": LlamaConfig(**SIZES),
    "even llama": LlamaConfig(**SIZES | {"num_key_value_heads": 2}),
    "tied qwen": Qwen2Config(**SIZES, tie_word_embeddings=True),  # which has biases
    # Its sizes suit float8's blocks, also on two workers.
    "experts": Qwen3MoeConfig(
        **SIZES
        | {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
        | {"initializer_range": 0.04},
        head_dim=128,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=256,
    ),
}


def model(kind, seed):
    torch.manual_seed(seed)
    made = AutoModelForCausalLM.from_config(CONFIGS[kind]).eval()
    for parameter in made.parameters():
        if parameter.ndim == 1:
            parameter.data += torch.randn_like(parameter) / 10
        if parameter.ndim == 3:  # so that no two seeds' experts have similar scales
            parameter.data /= 1 + seed
    return made


def with_lora(base):
    torch.manual_seed(7)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(base, config)


def sharded(model, shard=ash.fully_shard):
    for module in model.modules():
        if type(module).__name__.endswith("DecoderLayer"):
            shard(module)
    shard(model)
    return model


def save_with_tokenizer(model, folder):
    """Each token is a number."""
    words = {str(number): number for number in range(SIZES["vocab_size"])}
    tokenizer = Tokenizer(WordLevel(words, unk_token="0"))
    tokenizer.pre_tokenizer = WhitespaceSplit()
    special = {"pad_token": "0", "eos_token": "2"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    model.save_pretrained(folder)


def save_in_float8(model, folder):
    """In blocks, as DeepSeek's and Qwen's checkpoints are.

    Returns the model that they stand for.
    """
    model.save_pretrained(folder)
    rule = Quantize("*_proj.weight", "*_proj.weight_scale_inv", (128, 128), torch.float8_e4m3fn)
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    routers = [name for name, _ in model.named_modules() if name.endswith(".gate")]
    settings |= {"weight_block_size": [128, 128], "modules_to_not_convert": ["lm_head", *routers]}
    weights, config = (
        load_file(folder / "model.safetensors"),
        json.loads((folder / "config.json").read_text()),
    )
    ash.export(weights, folder, rules=[rule], config=config | {"quantization_config": settings})
    undo = Dequantize("*.weight", "*.weight_scale_inv", (128, 128))
    ash.export(
        load_file(folder / "model.safetensors"), folder / "plain", rules=[undo], config=config
    )
    return AutoModelForCausalLM.from_pretrained(folder / "plain", dtype=torch.float32).eval()


@torch.no_grad()
def next_token(model, prompt=PROMPT):
    return model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)


def served(llm):
    """Asking for the prompt's own log-probabilities would bypass the prefix cache."""
    from vllm import SamplingParams

    asked = SamplingParams(max_tokens=1, temperature=0, logprobs=-1, detokenize=False)
    (result,) = llm.generate({"prompt_token_ids": PROMPT}, asked, use_tqdm=False)
    if result.outputs[0].finish_reason == "error":
        raise ash.AnyshardError(result.outputs[0].stop_reason)
    (found,) = result.outputs[0].logprobs
    return [found[token].logprob for token in range(SIZES["vocab_size"])], result.num_cached_tokens


def assert_serves(engine, model, tolerance=1e-3, served=served):
    torch.testing.assert_close(
        torch.tensor(engine(served)[0]), next_token(model), rtol=0, atol=tolerance
    )
