"""The three jobs that `run.py` starts. Fingerprints prove each hand-over between them."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM

import anyshard as ash

TEXT = b"Every shard goes where it is wanted, and nowhere else. "


def on_meta(source):
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(source)
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def sharded(source, mesh):
    """A model that has no memory yet, and of which no rank will ever hold the whole."""
    model = on_meta(source)
    for unit in (*model.model.layers, model):
        ash.fully_shard(unit, mesh=mesh)
    return model


def begin(mesh, source, scratch, address):
    model = sharded(source, mesh)
    ash.load(source, into=model)
    in_files = {}
    for path in Path(source).glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            keys = file.keys()
            in_files |= {key: ash.fingerprint(file.get_tensor(key).float()) for key in keys}
    prove("loaded the weights into a meta model", ash.fingerprint(model), in_files)

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    train(model, optimizer, mesh, range(1, 4))
    ash.save({"model": model, "optim": optimizer, "step": 3}, scratch / "checkpoint")
    note(scratch / "saved.json", fingerprints(model, optimizer))
    say("saved the model and the optimizer")


def resume(mesh, source, scratch, address):
    model = sharded(source, mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    step = ash.load(scratch / "checkpoint", into={"model": model, "optim": optimizer})["step"]
    expected = json.loads((scratch / "saved.json").read_text())
    prove(f"resumed from step {step}", fingerprints(model, optimizer), expected)
    train(model, optimizer, mesh, [step + 1])
    note(scratch / "published.json", ash.fingerprint(model))
    with ash.Publisher(address) as publisher:
        publisher.publish(model, version=step + 1, wait_for=1)


def serve(mesh, source, scratch, address):
    columns = {
        key: ash.distribute_tensor(torch.empty(p.shape), mesh, [ash.Shard(-1)], src_data_rank=None)
        for key, p in on_meta(source).named_parameters()
    }
    with ash.Subscriber(address) as subscriber:
        version = subscriber.pull(into=columns)
    published = json.loads((scratch / "published.json").read_text())
    prove(
        f"a second job pulled version {version} as column shards",
        published,
        ash.fingerprint(columns),
    )


def train(model, optimizer, mesh, steps):
    batch = torch.tensor([list(TEXT)], device=mesh.device_type).roll(-mesh.get_rank())
    for step in steps:
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        say(f"step {step}, loss {loss.item():.3f}")


def fingerprints(model, optimizer):
    return ash.fingerprint({"model": model, "optim": optimizer.state_dict()["state"]})


def prove(what, found, expected):
    if not expected or not expected.items() <= found.items():
        sys.exit(f"{what}: the fingerprints DIFFER")
    say(f"{what}: {len(expected)} fingerprints match")


def note(path, value):
    if dist.get_rank() == 0:
        path.write_text(json.dumps(value))


def say(text):
    if dist.get_rank() == 0:
        print(f"  {dist.get_world_size()} ranks | {text}", flush=True)


if __name__ == "__main__":
    job, source, scratch, address = sys.argv[1:]
    size = int(os.environ["WORLD_SIZE"])
    device_type = None if torch.accelerator.device_count() >= 3 else "cpu"
    jobs = {"begin": begin, "resume": resume, "serve": serve}
    jobs[job](ash.init_device_mesh(device_type, (size,)), source, Path(scratch), address)
    dist.destroy_process_group()
