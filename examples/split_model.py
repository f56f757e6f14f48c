"""A model in three parts on three workers, trained with distributed autograd.

    torchrun --standalone --nproc-per-node 3 examples/split_model.py

The first worker drives, and keeps the last layer. It also trains a whole copy of the model by
itself, to show that the losses are the same.
"""

import copy
import os

import torch
import torch.nn.functional as F
from torch import nn

from anyshard import rpc
from anyshard.rpc import DistributedOptimizer, RemoteModule
from anyshard.rpc import autograd as dist_autograd

DIGITS, WIDTH = 10, 32


@rpc.expose
class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(WIDTH, WIDTH, batch_first=True)

    def forward(self, x):
        return self.rnn(x)[0][:, -1]


def train():
    table = RemoteModule("worker1", nn.Embedding, args=(DIGITS, WIDTH))
    reader, head = RemoteModule("worker2", Reader), nn.Linear(WIDTH, DIGITS)
    refs = [*table.remote_parameters(), *reader.remote_parameters()]
    optimizer = DistributedOptimizer(
        torch.optim.Adam, refs + [rpc.RRef(each) for each in head.parameters()], lr=0.01
    )

    copies = [part.get_module_rref().to_here() for part in (table, reader)]
    whole = nn.Sequential(*copies, copy.deepcopy(head))
    whole_optimizer = torch.optim.Adam(whole.parameters(), lr=0.01)

    for step in range(101):
        digits = torch.randint(DIGITS, (64, 5))
        largest = digits.amax(1)
        with dist_autograd.context() as context:
            loss = F.cross_entropy(head(reader(table(digits))), largest)
            dist_autograd.backward(context, [loss])
            optimizer.step(context)

        whole_optimizer.zero_grad()
        (whole_loss := F.cross_entropy(whole(digits), largest)).backward()
        whole_optimizer.step()
        torch.testing.assert_close(loss, whole_loss)
        if step % 20 == 0:
            print(f"step {step}: loss {loss.item():.3f}, the same as in one process")
    assert loss < 0.5


if __name__ == "__main__":
    torch.manual_seed(rank := int(os.environ["RANK"]))
    options = rpc.Options(expose=[nn.Embedding, torch.optim.Adam])
    rpc.init_rpc(f"worker{rank}", rpc_backend_options=options)
    if rank == 0:
        train()
    rpc.shutdown()
