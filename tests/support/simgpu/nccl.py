"""A stand-in for ProcessGroupNCCL: when a communicator's operations run, and how they end."""

import os
import queue
import sys
import threading
import time
import traceback
import weakref
from datetime import timedelta
from functools import partial

import _sim
import torch
import torch.distributed as dist

from tests.support import simgpu
from tests.support.simgpu import collectives
from tests.support.simgpu.collectives import Operation
from tests.support.simgpu.links import Aborted, Links

_queues = {}
_communicators = weakref.WeakSet()


def _queue_of(owner):
    """Jobs that a thread runs one at a time. The thread is unknown to `threading`, as a GPU is."""

    def serve():
        while True:
            jobs.get()()

    if owner not in _queues:
        jobs = _queues[owner] = queue.SimpleQueue()
        threading._start_new_thread(serve, ())
    return _queues[owner]


class Communicator:
    def __init__(self, store, rank, size, options, has_watchdog):
        self._rank, self._size, self._name = rank, size, options.group_name
        self._links = Links(store, rank, options._timeout.total_seconds())
        self._has_watchdog = has_watchdog
        self._checks_nan = os.environ.get("TORCH_NCCL_NAN_CHECK") == "1"
        self._is_serial = os.environ.get("SIM_SERIAL") != "0"
        self._device = self._jobs = None
        self._is_shut_down = False
        self._flights = {}  # those that have not ended, with their operations
        self._lock = threading.Lock()
        _communicators.add(self)

    def check_usable(self):
        if self._links.is_aborted or self._is_shut_down:
            raise dist.DistBackendError("NCCL communicator was aborted")

    def prepare(self, operations, device, is_batch):
        """Checks a launch, and connects if it is the first. That blocks the host, as in NCCL."""
        operations = [Operation(*each) for each in operations]
        for operation in operations:
            collectives.check(operation, self._size)
        if self._device not in (None, device):
            raise dist.DistBackendError("One NCCL communicator was used from two devices")
        self._device = device
        self._jobs = _queue_of(device if self._is_serial else self)
        is_lone_pair = operations[0].is_pairwise and not is_batch
        peers = {operations[0].argument} if is_lone_pair else set(range(self._size))
        try:
            self.check_usable()
            self._links.connect(peers - {self._rank}, (os.environ.get("NCCL_HOSTID"), device))
        except Aborted:
            raise dist.DistBackendError("NCCL communicator was aborted") from None
        except TimeoutError:
            raise dist.DistBackendError("NCCL timed out while connecting") from None
        return operations

    def launch(self, operations, flight):
        name = "send/recv" if operations[0].is_pairwise else operations[0].name
        read = sum(collectives.nbytes(each.inputs) for each in operations)
        written = sum(collectives.nbytes(each.outputs) for each in operations)
        thread = threading._active.get(threading.get_ident())
        by = thread.name if thread and not thread.name.startswith("Dummy") else "autograd"
        simgpu.launches.append(simgpu.Launch(name, max(read, written), self._name, self._size, by))
        self._flights[flight] = operations
        self._jobs.put(lambda: self._run(operations, flight))
        if self._links.is_aborted:  # by another thread, since `prepare`
            self._end(flight, None)

    def _run(self, operations, flight):
        if flight not in self._flights:
            return
        flight.await_turn()
        try:
            with torch.inference_mode():
                if self._checks_nan and not self._links.is_aborted:
                    _report_nan(operations)
                if operations[0].is_pairwise:  # they may end before their last bytes have left
                    end = partial(self._end, flight)
                    results = collectives.run(operations, self._links, self._size, end)
                else:
                    runs = (collectives.run([each], self._links, self._size) for each in operations)
                    results = [pair for pairs in runs for pair in pairs]
            self._end(flight, results)
        except Aborted:
            self._end(flight, None)
        except TimeoutError:
            if self._has_watchdog:
                print("The NCCL watchdog ends this process: a timeout.", file=sys.stderr)
                os.abort()
            self._stop()
        except Exception as error:
            traceback.print_exc()
            _sim.report(f"{operations[0].name} failed: {error!r}")
            self._stop()

    def _end(self, flight, results):
        """Writes the outputs, once. Without results, as after an abort, they are all NaN."""
        with self._lock, torch.inference_mode():
            if (operations := self._flights.pop(flight, None)) is None:
                return
            for target, values in results or ():
                collectives.raw(target).copy_(collectives.raw(values))
            for operation in operations if results is None else ():
                for target in operation.outputs:
                    collectives.raw(target).fill_(0xFF)
        flight.finish(results is None)

    def abort(self):
        """Stops its own operations, and then frees memory, which waits for the whole device."""
        self._stop()
        others = [each for each in list(_communicators) if each._device == self._device]
        awaited = [(each, flight) for each in others for flight in list(each._flights)]
        while any(flight in each._flights for each, flight in awaited):
            time.sleep(0.005)

    def _stop(self):
        self._links.abort()
        for flight in list(self._flights):
            self._end(flight, None)
        self._close_links()

    def shutdown(self):
        """Returns once the last bytes have left."""
        while self._flights or self._links.is_sending:
            time.sleep(0.005)
        self._close_links()

    def _close_links(self):
        self._is_shut_down = True
        if self._jobs is not None:
            self._jobs.put(self._links.close)


def _report_nan(operations):
    for operation in operations:
        for tensor in operation.inputs:
            if tensor.is_floating_point() and (count := int(tensor.float().isnan().sum())):
                _sim.report(f"NaN: {count} elements in the input of {operation.name}")


class ProcessGroupNCCL(_sim.Backend):
    class Options:
        def __init__(self, is_high_priority_stream=False):
            self.is_high_priority_stream = is_high_priority_stream
            self._timeout, self.group_name = timedelta(minutes=10), ""

    @staticmethod
    def get_runtime_nccl_version():
        return tuple(map(int, os.environ.get("SIM_NCCL", "2.30.7").split(".")))

    def __init__(self, store, rank, size, options):
        is_blocking = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") == "1"
        handles_errors = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") not in ("0", "2")
        communicator = Communicator(store, rank, size, options, handles_errors and not is_blocking)
        limit = options._timeout // timedelta(milliseconds=1)
        super().__init__(rank, size, communicator, limit if is_blocking else None)
