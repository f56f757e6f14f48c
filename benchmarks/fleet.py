"""Deltas, relays and commits. Hosts are network namespaces, so making them must be allowed."""

import os
import subprocess

import torch

import anyshard as ash
from benchmarks.harness import medians, mib, ms, show, verdict
from benchmarks.sync import gpt2_shapes
from tests.support import hosts

ADDRESS = f"tcp://{hosts.address_of(0)}:5600"
kept = {}


def weights():
    torch.manual_seed(0)
    return {key: torch.randn(shape, dtype=torch.bfloat16) for key, shape in gpt2_shapes().items()}


def start_trainer(rank):
    kept.update(state=weights(), end=ash.Publisher(ADDRESS))
    return sum(each.nbytes for each in kept["state"].values())


def start_replica(rank, is_named):
    kept["state"] = {k: torch.zeros(s, dtype=torch.bfloat16) for k, s in gpt2_shapes().items()}
    kept["end"] = ash.Subscriber(ADDRESS, name=str(os.getpid()) if is_named else None)


def train(rank):
    """Changes 2% of the elements, at random places."""
    for tensor in kept["state"].values():
        tensor.view(torch.int16).add_(torch.rand(tensor.shape) < 0.02)


def publish(rank, count):
    """Returns the bytes that crossed the trainer's link, both ways and with their headers."""
    before = hosts.link_bytes()
    kept["end"].publish(kept["state"], wait_for=count)
    return hosts.link_bytes() - before


def pull(rank, delta):
    kept["end"].pull(kept["state"], delta=delta)


def fingerprint(rank):
    return ash.fingerprint(kept["state"])


def sync(trainer, replicas, delta=False):
    for replica in replicas:
        replica.start(pull, delta)
    (crossed,) = trainer.run(publish, len(replicas))
    for replica in replicas:
        replica.finish()
    return crossed


def checked(trainer, replicas, delta=False):
    trainer.run(train)
    crossed, right = sync(trainer, replicas, delta), trainer.run(fingerprint)
    assert all(replica.run(fingerprint) == right for replica in replicas)
    return crossed


def deltas():
    with hosts.two_hosts() as names, hosts.jobs_on(names) as (trainer, replica):
        for name in names:
            limit = ["tbf", "rate", "1gbit", "burst", "256k", "latency", "50ms"]
            subprocess.run(
                ["tc", "-n", name, "qdisc", "add", "dev", hosts.LINK, "root", *limit], check=True
            )
        (size,), _ = trainer.run(start_trainer), replica.run(start_replica, False)
        whole = checked(trainer, [replica])
        (full,) = medians([lambda: sync(trainer, [replica])], 5, 0, lambda: trainer.run(train))
        checked(trainer, [replica], delta=True)  # a full pull in between would leave no base
        (ours,) = medians(
            [lambda: sync(trainer, [replica], True)], 7, 0, lambda: trainer.run(train)
        )
        some = checked(trainer, [replica], delta=True)
    work, share = f"2% of {mib(size)} changed", some / whole
    return [
        [
            work,
            mib(some),
            f"a full pull: {mib(whole)}",
            f"{share:.1%}",
            f"8%: {verdict(share <= 0.08)}",
        ],
        [
            "at 1 Gbit/s",
            ms(ours),
            ms(full),
            f"{full / ours:.1f}x",
            f"5x: {verdict(full >= 5 * ours)}",
        ],
    ]


def relays():
    with hosts.on_a_switch(9) as names, hosts.jobs_on(names) as (trainer, *replicas):
        trainer.run(start_trainer)
        for replica in replicas:
            replica.run(start_replica, True)
        one, eight = checked(trainer, replicas[:1]), checked(trainer, replicas)
    work, goal = "the trainer's link, 8 replicas", f"2x: {verdict(eight <= 2 * one)}"
    return [[work, mib(eight), f"one replica: {mib(one)}", f"{eight / one:.2f}x", goal]]


def commits():
    state, staged = weights(), []
    target = {key: torch.zeros_like(each) for key, each in state.items()}

    def stage():
        if not staged:
            staged.append(sub.stage(target, again=True))

    def copy():
        for key, each in state.items():
            target[key].copy_(each)

    with ash.Publisher("tcp://127.0.0.1:0") as pub, ash.Subscriber(pub.address) as sub:
        pub.publish(state)
        sub.stage(target).commit()
        assert ash.fingerprint(target) == ash.fingerprint(state)
        ours, plain = medians([lambda: staged.pop().commit(), copy], between=stage)
    goal = f"1.3x: {verdict(ours <= 1.3 * plain)}"
    return [["the pause at commit", ms(ours), f"copy_: {ms(plain)}", f"{ours / plain:.2f}x", goal]]


def main():
    torch.set_num_threads(1)
    rows = commits() + deltas() + relays()
    show(
        "A fleet, with GPT-2's shapes in bfloat16",
        ["work", "anyshard", "beside", "ratio", "target"],
        rows,
    )
