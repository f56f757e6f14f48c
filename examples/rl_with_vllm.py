"""A whole loop of reinforcement learning: vLLM generates, and a sharded trainer learns.

    torchrun --standalone --nproc-per-node 2 examples/rl_with_vllm.py

The model is rewarded for answering in digits. After each step, vLLM pulls the new weights straight
from the trainer's shards. On GPUs, vLLM takes the one after the trainer's.
"""

import argparse
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import anyshard as ash

PROMPTS = ["The answer is", "My favourite is", "I would say", "The best one is"]
SAMPLES, TOKENS = 8, 4  # for each prompt, and in each sample

# These four run in the engine's process.


def start_engine(model, address, options):
    global llm
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["LOCAL_WORLD_SIZE"]
    for name in [name for name in os.environ if name.startswith(("TORCHELASTIC", "MASTER"))]:
        del os.environ[name]  # vLLM has a process group of its own
    from vllm import LLM

    llm = LLM(model, **{"weight_transfer_config": {"backend": "anyshard"}, **options})
    llm.init_weight_transfer_engine({"init_info": {"address": address}})


def update_engine():
    llm.start_weight_update()
    llm.update_weights({"update_info": {}})
    llm.finish_weight_update()


def stop_engine():
    llm.llm_engine.engine_core.shutdown()


def generate(prompts):
    """Each sample's prompt, its tokens, and their log-probability."""
    from vllm import SamplingParams

    asked = SamplingParams(n=SAMPLES, max_tokens=TOKENS, ignore_eos=True, logprobs=0)
    return [
        (result.prompt_token_ids, list(output.token_ids), output.cumulative_logprob)
        for result in llm.generate(prompts, asked, use_tqdm=False)
        for output in result.outputs
    ]


def log_probabilities(model, samples, device):
    """Of each sample's tokens, given its prompt."""
    rows = [torch.tensor(prompt + tokens) for prompt, tokens, _ in samples]
    batch = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(device)
    chosen = model(batch).logits[:, :-1].log_softmax(-1).gather(-1, batch[:, 1:, None])
    ends = [len(row) - 1 for row in rows]
    return torch.stack(
        [row[end - TOKENS : end].sum() for row, end in zip(chosen, ends, strict=True)]
    )


def main(args):
    mesh = ash.init_device_mesh(None, (int(os.environ["WORLD_SIZE"]),))
    rank, device = mesh.get_rank(), mesh.device_type
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    for unit in (*model.model.layers, model):
        ash.fully_shard(unit, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-4)

    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        publisher = stack.enter_context(ash.Publisher("tcp://127.0.0.1:0"))
        engine = stack.enter_context(ProcessPoolExecutor(1, spawn))
        if rank == 0:
            engine.submit(start_engine, args.model, publisher.address, args.engine).result()
            stack.callback(engine.submit, stop_engine)
        for step in range(args.steps):
            shared = [engine.submit(generate, PROMPTS).result() if rank == 0 else None]
            dist.broadcast_object_list(shared)
            (samples,) = shared
            texts = [tokenizer.decode(tokens).replace(" ", "") for _, tokens, _ in samples]
            rewards = torch.tensor([sum(map(str.isdigit, t)) / max(len(t), 1) for t in texts])
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)

            own = slice(rank, None, mesh.size())
            ours = log_probabilities(model, samples[own], device)
            (-advantages[own].to(device) * ours).mean().backward()
            optimizer.step()
            optimizer.zero_grad()

            updating = engine.submit(update_engine) if rank == 0 else None
            publisher.publish(model, wait_for=1)
            if rank == 0:
                updating.result()
                gap = (ours.cpu() - torch.tensor([each[2] for each in samples[own]])).abs().max()
                mean = rewards.mean()
                print(
                    f"step {step}: reward {mean:.2f}, log-probabilities within {gap:.1e} of vLLM's"
                )
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--engine", type=json.loads, default={}, help="vLLM's arguments, as JSON")
    main(parser.parse_args())
