"""A tiny Llama, with a tokenizer, text and adapters to go with it."""

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from torch.distributed.fsdp import fully_shard
from transformers import BitsAndBytesConfig, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from tests.frameworks.ranks import is_sharded_run

WORDS = ["<pad>", "<end>", *(f"w{index}" for index in range(39))]  # an odd number: uneven shards
BATCH, LENGTH = 4, 8  # a batch is shared among the ranks

# With the default eps, Adam would turn rounding in gradients near zero into whole steps.
ADAM = {"lr": 1e-2, "eps": 1e-4}


def llama(tied=False):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    ids = {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1}
    return LlamaForCausalLM(LlamaConfig(**sizes, **heads, **ids, tie_word_embeddings=tied))


def tokenizer():
    words = Tokenizer(WordLevel({word: index for index, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def tokens(seed, rows=BATCH):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, len(WORDS), (rows, LENGTH), generator=generator)


def text(row):
    return " ".join(WORDS[index] for index in row)


def lora_config():
    """Both matrices start out random, so the adapter changes the model from the first step."""
    return LoraConfig(
        task_type="CAUSAL_LM", r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False
    )


def with_lora(model):
    torch.manual_seed(1)
    return get_peft_model(model, lora_config())


def four_bits(storage):
    """Arguments for `from_pretrained`. `storage` is the dtype that the bits are packed in."""
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_quant_storage=storage
    )
    return {"quantization_config": config, "device_map": "cpu"}


def shard(model, **options):
    """Shards a Llama with what this module imported as PyTorch's `fully_shard`."""
    if is_sharded_run():
        blocks = [m for m in model.modules() if type(m).__name__ == "LlamaDecoderLayer"]
        for module in (*blocks, model):
            fully_shard(module, **options)
    return model


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]
