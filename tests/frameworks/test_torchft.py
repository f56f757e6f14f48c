"""torchft averages two sharded replicas through the all-reduce hook, as torchtitan has it do.

Its servers listen on every interface, so all runs in a network namespace that has only loopback.
"""

import os
import sys
from datetime import timedelta
from types import SimpleNamespace

import torch.distributed as dist

from tests.support.hosts import jobs_on, namespaces
from tests.support.training import assert_same, pair, reference_backward, sgd, squared

LIGHTHOUSE, WAIT = "127.0.0.1:29510", timedelta(seconds=30)
servers = []  # which must outlive their rank's part, for the other replica


def train_a_replica(_, replica, rank):
    sys.modules["torchft.otel"] = SimpleNamespace(setup_logger=lambda name: None)
    import torchft
    from torchft.coordination import LighthouseServer
    from torchft.process_group import ManagedProcessGroup

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if (replica, rank) == (0, 0):
        servers.append(LighthouseServer(LIGHTHOUSE, min_replicas=2))
    store = dist.TCPStore("127.0.0.1", port := 29500 + replica, 2, rank == 0, WAIT)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    model, reference = pair(as_dtensor=True)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(WAIT),
        load_state_dict=None,
        state_dict=None,
        min_replica_size=2,
        rank=rank,
        world_size=2,
        store_addr="127.0.0.1",
        store_port=port,
        lighthouse_addr=f"http://{LIGHTHOUSE}",
        replica_id=str(replica),
        hostname="127.0.0.1",
        init_sync=False,
    )
    replicas = ManagedProcessGroup(manager)
    replicas.register("replicas")
    for module in (*model.blocks, model):
        module.set_all_reduce_hook(lambda flat: dist.all_reduce(flat, dist.ReduceOp.AVG, replicas))
    optimizer, expected = (
        torchft.Optimizer(manager, sgd(model.parameters())),
        sgd(reference.parameters()),
    )
    for step in range(3):
        for each in (optimizer, expected):
            each.zero_grad()
        squared(model, 2 * replica + rank, step).backward()
        reference_backward(reference, step, squared, size=4)
        for each in (optimizer, expected):
            each.step()
    assert manager.current_step() == 3
    assert_same(model, reference)


def test_two_replicas_train_as_the_unsharded_model():
    with namespaces(1) as names, jobs_on(names * 4) as jobs:
        for number, job in enumerate(jobs):
            job.start(train_a_replica, *divmod(number, 2))
        for job in jobs:
            job.finish()
