"""Weights into real vLLM, on a CPU, from a trainer of one process."""

import shutil
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

import anyshard as ash
from benchmarks.harness import medians, mib, ms, show, verdict
from tests.engines import serving

QUIET = {"VLLM_LOGGING_LEVEL": "ERROR", "TQDM_DISABLE": "1"}


def digest(worker):
    return [ash.fingerprint(p.data, group=ash.LOCAL) for p in worker.get_model().parameters()]


def clear(worker):
    for parameter in worker.get_model().parameters():
        parameter.data.zero_()


def stream(worker):
    worker.get_model().load_weights(worker.weight_transfer_engine.subscriber.stream())


def on_workers(llm, function):
    return llm.collective_rpc(function)


def update(llm):
    llm.start_weight_update()
    llm.update_weights({"update_info": {}})
    llm.finish_weight_update()


def reload(llm, folder):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
    llm.reset_prefix_cache()


class Serving:
    def __init__(self, engine, state):
        self.engine, self.state = engine, state
        self.publisher = ash.Publisher("tcp://127.0.0.1:0")
        self.right = engine(on_workers, digest)
        engine(serving.connect, self.publisher.address)

    def sync(self, *call):
        self.engine.start(*call or [update])
        self.publisher.publish(self.state, wait_for=1)
        self.engine.finish()

    def checked(self, way):
        """Returns the most bytes that a worker received."""
        self.engine(on_workers, clear)
        before = self.engine(on_workers, "bytes_received")
        way()
        assert self.engine(on_workers, digest) == self.right
        return max(map(int.__sub__, self.engine(on_workers, "bytes_received"), before))


def beside_reloading(folder):
    model = AutoModelForCausalLM.from_pretrained(serving.REAL_MODEL, dtype=torch.bfloat16)
    state = {name: each.detach().clone() for name, each in model.named_parameters()}
    source = snapshot_download(serving.REAL_MODEL, allow_patterns=["*.json", "model.safetensors"])
    shutil.copy(Path(source, "config.json"), folder)

    def save():
        save_file(state, Path(folder, "model.safetensors"))

    save()
    with serving.engine(folder, QUIET, skip_tokenizer_init=True) as engine:
        job = Serving(engine, state)
        ways = [job.sync, lambda: (save(), engine(reload, folder)), lambda: engine(reload, folder)]
        size, *_ = map(job.checked, ways)
        ours, both, alone = medians(ways, repeats=9, warmups=1)
        job.publisher.close()
    work, goal = f"SmolLM2-135M, {mib(size)}", f"3x: {verdict(both >= 3 * ours)}"
    return [
        [work, ms(ours), f"save to tmpfs and reload: {ms(both)}", f"{both / ours:.1f}x", goal],
        [work, ms(ours), f"the reload alone: {ms(alone)}", f"{alone / ours:.1f}x", ""],
    ]


def beside_streaming(folder):
    """SmolLM2 has 9 heads, which two workers can't share, so this one has 8."""
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 4, "hidden_size": 512}
    config = AutoConfig.from_pretrained(serving.REAL_MODEL, **sizes)
    (model := AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)).save_pretrained(
        folder
    )
    with serving.engine(folder, QUIET, skip_tokenizer_init=True, tensor_parallel_size=2) as engine:
        job = Serving(engine, model.state_dict())
        ways = [job.sync, lambda: job.sync(on_workers, stream)]
        some, whole = map(job.checked, ways)
        ours, streamed = medians(ways, repeats=9, warmups=1)
        job.publisher.close()
    work, share = f"tensor parallel 2, {mib(whole)}", some / whole
    goal = f"1.5x: {verdict(streamed >= 1.5 * ours)}"
    return [
        [work, ms(ours), f"stream: {ms(streamed)}", f"{streamed / ours:.1f}x", goal],
        [
            "a worker's bytes",
            mib(some),
            mib(whole),
            f"{share:.3f}",
            f"0.55: {verdict(share <= 0.55)}",
        ],
    ]


def main():
    torch.set_num_threads(1)
    rows = []
    for measure in (beside_reloading, beside_streaming):
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            rows += measure(folder)
    show("Weights into vLLM", ["work", "anyshard", "beside", "ratio", "target"], rows)
