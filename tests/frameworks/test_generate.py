"""transformers' `generate`, when the ranks reach the end token at different steps."""

import pytest
import torch
from torch.distributed import fsdp

from tests.frameworks.models import llama, shard, tokens
from tests.frameworks.ranks import RANKS, check_engine, own_rows, sharded, unsharded

LONGEST = 8


def generate(prompts, end=None, registered=False):
    model = shard(llama().eval())
    if registered:
        fsdp.register_fsdp_forward_method(model, "generate")
    own = own_rows(prompts)
    written = model.generate(
        own,
        attention_mask=torch.ones_like(own),
        max_new_tokens=LONGEST,
        do_sample=False,
        eos_token_id=end,
    )
    check_engine(model)
    return written[0, prompts.shape[1] :].tolist()


@pytest.mark.parametrize("registered", [False, True], ids=["unregistered", "registered"])
def test_each_rank_writes_what_the_unsharded_model_does(registered):
    prompts = tokens(0, RANKS)
    end = unsharded(generate, prompts[:1])[1]
    expected = [unsharded(generate, prompt[None], end) for prompt in prompts]
    assert len(expected[0]) <= 2 < len(expected[1])
    assert sharded(generate, prompts, end, registered) == expected
