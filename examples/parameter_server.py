"""A parameter server: rank 0 holds the model, and the other ranks send it gradients.

    torchrun --standalone --nproc-per-node 3 examples/parameter_server.py

The server steps once it has a gradient from every trainer, and answers them all with the new
weights. At the end it checks the result against the same training in one process.
"""

import argparse
import os
import threading

import torch
from torch import nn

from anyshard import rpc


def make_model():
    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
    return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def loss_on_batch(model, step, trainer):
    seed = 1000 * step + trainer
    x = torch.randn(64, 8, generator=torch.Generator().manual_seed(seed))
    return nn.functional.mse_loss(model(x), x[:, :1].sin() + x[:, 1:2] - x[:, 2:3])


@rpc.expose
class ParameterServer:
    """Trainers may call its public methods."""

    def __init__(self, trainers):
        self.model, self.optimizer = make_model()
        self.trainers, self.reports = trainers, []
        self.lock, self.stepped = threading.Lock(), torch.futures.Future()

    def weights(self):
        return {name: tensor.clone() for name, tensor in self.model.state_dict().items()}

    @rpc.functions.async_execution
    def push(self, step, loss, gradients):
        """A future of the next weights: no thread is held while other trainers catch up."""
        with self.lock:
            stepped = self.stepped
            self.reports.append((loss, *gradients))
            if len(self.reports) == self.trainers:
                losses, *columns = zip(*self.reports, strict=True)
                for parameter, column in zip(self.model.parameters(), columns, strict=True):
                    parameter.grad = torch.stack(column).mean(0)
                self.optimizer.step()
                if step % 10 == 0:
                    print(f"step {step:3}  loss {sum(losses) / len(losses):.4f}", flush=True)
                self.reports, self.stepped = [], torch.futures.Future()
                stepped.set_result(self.weights())
        return stepped


@rpc.expose
def train(server, steps):
    """Runs on a trainer. `server` is an RRef."""
    model, _ = make_model()
    weights = server.rpc_sync().weights()
    for step in range(steps):
        model.load_state_dict(weights)
        loss = loss_on_batch(model, step, rpc.get_worker_info().id)
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        weights = server.rpc_sync().push(step, loss.item(), gradients)


def serve(trainers, steps):
    server = ParameterServer(len(trainers))
    model, optimizer = make_model()
    model.load_state_dict(server.weights())

    handle = rpc.RRef(server)
    torch.futures.wait_all(
        [rpc.rpc_async(rank, train, args=(handle, steps), timeout=0) for rank in trainers]
    )

    for step in range(steps):
        optimizer.zero_grad()
        torch.stack([loss_on_batch(model, step, rank) for rank in trainers]).mean().backward()
        optimizer.step()
    torch.testing.assert_close(server.weights(), model.state_dict(), atol=1e-4, rtol=1e-4)
    print(f"{len(trainers)} trainers, {steps} steps: the model matches one process's")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if size < 2:
        parser.error("start it with: torchrun --standalone --nproc-per-node 3")
    torch.manual_seed(0)
    rpc.init_rpc(f"trainer{rank}" if rank else "server")
    if rank == 0:
        serve(range(1, size), steps)
    rpc.shutdown()  # the trainers serve from here until everyone is done


if __name__ == "__main__":
    main()
