import threading
import weakref

import torch

from anyshard.comm.world import current_job
from anyshard.fsdp.deadlock_watch import DeadlockWatch
from anyshard.runtime import patches


def test_looking_for_a_stall_keeps_no_threads_tensors_alive():
    def step():
        activation = torch.ones(1)
        watcher = threading.Thread(target=DeadlockWatch(current_job(), print)._find_block)
        watcher.start()
        watcher.join()
        return weakref.ref(activation)

    with patches.collector_paused():
        assert step()() is None
