"""Tiny models for vLLM, and the log-probabilities that transformers gives them."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen2Config

import anyshard as ash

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
    "tied qwen": Qwen2Config(**SIZES, tie_word_embeddings=True),  # which has biases
}


def model(kind, seed):
    torch.manual_seed(seed)
    made = AutoModelForCausalLM.from_config(CONFIGS[kind]).eval()
    for parameter in made.parameters():
        if parameter.ndim == 1:
            parameter.data += torch.randn_like(parameter) / 10
    return made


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


def assert_serves(engine, model, tolerance=1e-3):
    torch.testing.assert_close(
        torch.tensor(engine(served)[0]), next_token(model), rtol=0, atol=tolerance
    )
