"""A real model from the hub's cache into a sharded one, beside `from_pretrained` and then FSDP2."""

import gc

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

import anyshard as ash
from anyshard.formats import hub
from benchmarks.harness import MIB, medians, mib, ms, on_ranks, peak_bytes, show, verdict

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "facebook/bart-large-cnn")
CAP = 32 * MIB


def loaders(folder, dtype):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    mesh = ash.init_device_mesh("cpu", (dist.get_world_size(),))
    their_mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = getattr(transformers, config.architectures[0])

    def theirs():
        model = kind.from_pretrained(folder, dtype=dtype)
        for module in list(model.modules()):
            if type(module).__name__ in model._no_split_modules:
                fully_shard(module, mesh=their_mesh)
        return fully_shard(model, mesh=their_mesh)

    with torch.device("meta"):  # so that neither pays for imports
        ash.fully_shard(kind(config), mesh=mesh), fully_shard(kind(config), mesh=their_mesh)
    assert ash.from_pretrained
    return [
        lambda: ash.from_pretrained(folder, mesh=mesh, dtype=dtype, max_buffer_bytes=CAP),
        theirs,
    ]


def times(folder, dtype):
    both = loaders(folder, dtype)
    assert ash.fingerprint(both[0]()) == ash.fingerprint(both[1]())
    kept = []

    def timed(loader):
        return lambda: kept.append(loader())

    def clear():
        kept.clear(), gc.collect()

    return medians(list(map(timed, both)), repeats=7, warmups=1, between=clear)


def memory(folder, dtype, side):
    """In a process of its own, so that there is no freed memory to reuse."""
    loader, kept = loaders(folder, dtype)[side], []
    peak = peak_bytes(lambda: kept.append(loader()))
    return peak, sum(parameter.to_local().nbytes for parameter in kept[0].parameters())


def main():
    rows = []
    for name, dtype in [(MODELS[0], torch.float32), *((name, "auto") for name in MODELS)]:
        ours, peer = on_ranks(2, times, folder := hub.download(hub.HubId(name)), dtype)
        (peak, share), (their_peak, _) = (on_ranks(2, memory, folder, dtype, i) for i in (0, 1))
        rows.append([name.partition("/")[2], dtype, ms(ours), ms(peer), f"{peer / ours:.2f}x"])
        rows[-1] += [verdict(peer / ours >= 2), mib(share), mib(peak), mib(their_peak)]
        rows[-1].append(verdict(peak <= 1.2 * share + CAP))
    header = [
        "",
        "dtype",
        "anyshard",
        "theirs",
        "ratio",
        "2x",
        "share",
        "peak",
        "theirs",
        "1.2x + cap",
    ]
    show("A cached hub model into 2 shards", header, rows)


if __name__ == "__main__":
    main()
