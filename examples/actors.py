"""Actors join and leave a learner while it runs. One is killed, and comes back under its name.

    python examples/actors.py

The actors play a row of slot machines with the learner's policy, and it learns which pays best.
"""

import argparse
import multiprocessing
import os
import signal
import threading

import torch
from torch import nn

from anyshard import rpc

ODDS = torch.tensor([0.2, 0.5, 0.8, 0.3])


@rpc.expose
class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(len(ODDS)))

    def forward(self):
        return torch.distributions.Categorical(logits=self.logits)


policy, lock = Policy(), threading.Lock()  # the learner's
optimizer = torch.optim.SGD(policy.parameters(), lr=0.5)


@rpc.expose
def greet(name):
    others = [each.name for each in rpc.get_worker_infos() if each.name != name]
    print(f"{name} has joined {', '.join(others)}", flush=True)
    return policy


@rpc.expose
def learn(arms, rewards):
    with lock:
        optimizer.zero_grad()
        (-policy().log_prob(arms) * (rewards - rewards.mean())).mean().backward()
        optimizer.step()
    return policy


def join(name, rank, address):
    options = rpc.Options(init_method=address, dynamic=True)
    rpc.init_rpc(name, rank=rank, rpc_backend_options=options)


def act(rank, rounds, is_doomed, address):
    join(name := f"actor{rank}", rank, address)
    latest = rpc.rpc_sync("learner", greet, args=(name,))
    for _ in range(rounds):
        arms = latest().sample((64,))
        latest = rpc.rpc_sync("learner", learn, args=(arms, torch.bernoulli(ODDS[arms])))
    if is_doomed:
        os.kill(os.getpid(), signal.SIGKILL)
    rpc.shutdown()  # which waits for no other worker


def main(address):
    join("learner", 0, address)
    spawn = multiprocessing.get_context("spawn")
    for shift in ([(1, 40, False), (2, 10, True)], [(2, 40, False), (3, 20, False)]):
        actors = [spawn.Process(target=act, args=(*each, address)) for each in shift]
        for actor in actors:
            actor.start()
        for actor in actors:
            actor.join()
    chance, arm = policy().probs.max(0)
    assert arm == ODDS.argmax()
    print(f"the learner now picks the best arm {chance.item():.0%} of the time")
    rpc.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--address", default="tcp://127.0.0.1:29600")
    main(parser.parse_args().address)
