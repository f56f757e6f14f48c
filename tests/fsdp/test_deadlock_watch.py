import threading
import weakref
from unittest import mock

import torch

from anyshard.comm.world import current_job
from anyshard.fsdp import deadlock_watch
from anyshard.fsdp.deadlock_watch import DeadlockWatch
from anyshard.runtime import collector


def test_looking_for_a_stall_keeps_no_threads_tensors_alive():
    def step():
        activation = torch.ones(1)
        watcher = threading.Thread(target=DeadlockWatch(current_job(), print)._find_block)
        watcher.start()
        watcher.join()
        return weakref.ref(activation)

    with collector.paused():
        assert step()() is None


def test_the_watch_outlives_an_error_in_one_tick(caplog):
    watch = mock.Mock(is_job_over=lambda: watch.tick.call_count == 3)
    watch.tick.side_effect = [RuntimeError("a group has gone"), RuntimeError("again"), None]
    with mock.patch.object(deadlock_watch, "_TICK", 0):
        deadlock_watch._watch_loop(lambda: watch)
    assert watch.tick.call_count == 3
    assert [record.exc_info[1].args for record in caplog.records] == [("a group has gone",)]
