"""Weights from Shard(0) on 2 ranks to Shard(1) on 2 others, in the steady state."""

import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import anyshard as ash
from benchmarks.harness import medians, mib, ms, on_ranks, show, verdict


def gpt2_shapes():
    shapes = {"wte": (50257, 768), "wpe": (1024, 768), "ln_f.weight": (768,), "ln_f.bias": (768,)}
    layers = {"qkv": (768, 2304), "proj": (768, 768), "fc": (768, 3072), "out": (3072, 768)}
    for block in range(12):
        for name, shape in {**layers, "ln_1": (768,), "ln_2": (768,)}.items():
            shapes |= {f"h.{block}.{name}.weight": shape, f"h.{block}.{name}.bias": shape[-1:]}
    return shapes


class TwoJobs:
    """Ranks 0 and 1 train, and 2 and 3 serve. They share a world so that the peers can run too."""

    def __init__(self, shapes, is_shared=False):
        self.trains = dist.get_rank() < 2
        self.mesh = ash.DeviceMesh("cpu", [0, 1] if self.trains else [2, 3])
        sharding = ash.Sharding(self.mesh, [ash.Shard(0 if self.trains else -1)])
        torch.manual_seed(0)
        self.state = {
            key: ash.distribute_tensor(torch.randn(shape), sharding, src_data_rank=None)
            for key, shape in shapes.items()
        }
        for x in self.state.values() if is_shared and self.trains else ():
            x.share_memory_()
        secret, address = "a benchmark on loopback", [None]
        if self.trains:
            self.end = ash.Publisher("tcp://127.0.0.1:0", group=self.mesh, secret=secret)
            address = [self.end.address]
        dist.broadcast_object_list(address)
        if not self.trains:
            self.end = ash.Subscriber(address[0], group=self.mesh, secret=secret)

    def sync(self):
        if self.trains:
            self.end.publish(self.state, wait_for=1)
        else:
            self.end.pull(self.state)

    def check(self, way):
        """The servers start out with the right values: clear them, and see them come back."""
        parts = [] if self.trains else [x.to_local() for x in self.state.values()]
        expected = [part.clone() for part in parts]
        for part in parts:
            part.zero_()
        way()
        assert all(map(torch.equal, parts, expected))


def gpt2(folder):
    jobs, shared = TwoJobs(gpt2_shapes()), TwoJobs(gpt2_shapes(), is_shared=True)
    dtensors = {key: x.to_dtensor() for key, x in jobs.state.items()}
    senders = dist.new_group([0, 2, 3])
    largest = torch.empty(max(x.numel() for x in dtensors.values()))

    def gather_and_broadcast():
        for x in dtensors.values():
            whole = x.full_tensor() if jobs.trains else largest[: x.numel()].view(x.shape)
            if dist.get_rank() != 1:
                dist.broadcast(whole, 0, senders)
            if not jobs.trains:
                x.to_local().copy_(whole.chunk(2, -1)[dist.get_rank() - 2])

    def through_files():
        group = jobs.mesh.get_group()
        if jobs.trains:
            writer = dcp.FileSystemWriter(folder, sync_files=False, overwrite=True)
            dcp.save(dtensors, storage_writer=writer, process_group=group)
        dist.barrier()
        if not jobs.trains:
            dcp.load(dtensors, checkpoint_id=folder, process_group=group)

    ways = [jobs.sync, gather_and_broadcast, through_files]
    for way in ways:
        jobs.check(way)
    shared.check(shared.sync)
    times = medians([shared.sync, *ways], repeats=7, warmups=0)
    shared.end.close()
    jobs.end.close()
    return sum(x.numel() * 4 for x in dtensors.values()), *times


def experts():
    jobs = TwoJobs({f"layers.{i // 500}.experts.{i % 500}": (32, 32) for i in range(30_000)})
    jobs.check(jobs.sync)
    (took,) = medians([jobs.sync], repeats=7, warmups=0)
    jobs.end.close()
    return took


def main():
    rows = []
    for transport in ("auto", "c10d"):
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            size, shared, ours, gathered, files = on_ranks(
                4, gpt2, folder, ANYSHARD_TRANSPORT=transport
            )
        cases = [
            ("ordinary", ours, "gather and broadcast", gathered, 10 if transport == "auto" else 2.5)
        ]
        cases.append(
            ("ordinary", ours, "DCP on tmpfs", files, 5.7 if transport == "auto" else None)
        )
        cases += [("shared", shared, "DCP on tmpfs", files, 10)] * (transport == "auto")
        for memory, own, name, took, target in cases:
            goal = f"{target}x: {verdict(took >= target * own)}" if target else ""
            work = f"GPT-2, {mib(size)}, {memory} memory, {transport}"
            rows.append([work, ms(own), f"{name}: {ms(took)}", f"{took / own:.1f}x", goal])
    took = on_ranks(4, experts)
    rows.append(["30,000 of 32x32", ms(took), "", "", f"1 s: {verdict(took < 1)}"])
    show("Weight sync", ["work", "anyshard", "beside", "faster", "target"], rows)
