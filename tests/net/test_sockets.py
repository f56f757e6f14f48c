"""Sockets, forked children, and running out of file descriptors."""

import errno
import itertools
import os
import pickle
import select
import socket
import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import anyshard as ash
from anyshard import rpc
from anyshard.errors import explained
from anyshard.formats import files
from anyshard.formats.detect import open_checkpoint
from anyshard.formats.transactions.folder import FolderTransaction
from anyshard.net import byte_stream, forks, sockets
from anyshard.net.directory import Directory
from anyshard.net.stores import JobStore
from anyshard.rpc import wire
from anyshard.rpc.connection import Connection
from tests.support.descriptors import descriptors_left
from tests.support.jobs import Job
from tests.support.rpc_jobs import SECRET, echo, started


@contextmanager
def raises_shortage(kind=OSError):
    with pytest.raises(kind, match="ulimit -n") as caught:
        yield
    assert isinstance(caught.value, ash.AnyshardError)


def with_ever_more_descriptors(attempt, kind=OSError):
    """What `attempt` gives once it has enough. Until then it must say what it lacks."""
    for count in itertools.count():
        try:
            with descriptors_left(count):
                result = attempt()
        except ash.AnyshardError as error:
            assert isinstance(error, kind) and str(error).count("ulimit -n") == 1, repr(error)
        else:
            assert count > 0
            return result


@pytest.fixture(scope="module")
def alone():
    with Job(1, backend=None) as job:
        yield job


def caused(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize("code", [errno.EMFILE, errno.ENFILE])
def test_a_shortage_is_explained_however_it_is_reported(code):
    bare = OSError(code, os.strerror(code))
    for error in (
        bare,
        caused(ValueError("it failed"), bare),
        caused(ash.CheckpointError("cannot read x"), bare),
        dist.DistNetworkError(f"socket: {os.strerror(code)}\nframe #0"),
    ):
        clearer = explained(error)
        assert isinstance(clearer, ash.AnyshardError) and isinstance(clearer, OSError)
        assert isinstance(clearer, ash.CheckpointError) == isinstance(error, ash.CheckpointError)
        assert "ulimit -n" in str(clearer) and clearer.errno == code
        assert clearer.__cause__ is error and explained(clearer) is clearer
        assert str(pickle.loads(pickle.dumps(clearer))) == str(clearer)


def test_other_errors_are_left_alone():
    circular = ValueError()
    for error in (
        OSError(errno.ENOENT, "No such file"),
        ash.PeerError("rank 1 failed: Too many open files", [1]),
        caused(KeyboardInterrupt(), OSError(errno.EMFILE, "")),
        caused(circular, circular),
    ):
        assert explained(error) is error


def use_a_directory(rank):
    store = JobStore(dist.HashStore())
    first = with_ever_more_descriptors(lambda: Directory(store, 0, "127.0.0.1"))
    assert first.own.local and first.own.start == 1
    second = Directory(store, 1, "127.0.0.1")
    sock, token = with_ever_more_descriptors(lambda: second.dial(0))
    assert sock.family == socket.AF_UNIX and token == first.own.token
    assert with_ever_more_descriptors(lambda: first.accept(first.listeners[0]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ANYSHARD_TRANSPORT", "c10d")
        far = Directory(store, 2, "127.0.0.1")
    assert with_ever_more_descriptors(lambda: far.dial(0))[0].family == socket.AF_INET


def test_a_directory_never_hides_a_shortage(alone):
    alone.run(use_a_directory)


def use_a_checkpoint(rank, folder):
    ash.save({"x": torch.ones(3)}, folder)
    stored = with_ever_more_descriptors(lambda: open_checkpoint(folder), ash.CheckpointError)
    verdict = with_ever_more_descriptors(lambda: files.verify(stored, int), ash.CheckpointError)
    assert verdict == ([], True)

    def begin_a_save():
        with FolderTransaction(folder, 1):
            assert all(map(os.path.exists, stored.files))

    with_ever_more_descriptors(begin_a_save, ash.CheckpointError)
    assert files.verify(open_checkpoint(folder), int) == ([], True)


def test_a_shortage_is_not_taken_for_a_damaged_checkpoint(alone, tmp_path):
    alone.run(use_a_checkpoint, str(tmp_path / "saved"))


def start_rpc(rank, method):
    options = rpc.Options(init_method=method, secret=SECRET, rpc_timeout=20)
    with_ever_more_descriptors(lambda: rpc.init_rpc("w", None, 0, 1, options))
    assert rpc.rpc_sync("w", echo, args=(1,)) == 1
    rpc.shutdown()


def test_init_rpc_reports_a_shortage(alone, address, tmp_path):
    alone.run(start_rpc, f"file://{tmp_path}/meet")
    alone.run(start_rpc, address)


def call_when_short(rank, short, left, nbytes):
    large = torch.arange(nbytes // 8)
    with started(rank, rpc_timeout=20):
        rpc.rpc_sync(1 - rank, echo, args=(1,))
        dist.barrier()
        with descriptors_left(left if rank == short else 100):
            dist.barrier()
            if rank == 0:
                with raises_shortage():
                    rpc.rpc_sync(1, echo, args=(large,))
            dist.barrier()
        dist.barrier()
        assert torch.equal(rpc.rpc_sync(1 - rank, echo, args=(large,)), large)


def test_a_call_reports_a_shortage_on_either_side_and_the_next_one_works():
    sizes = (1 << 20, 2 * byte_stream.RING_BYTES)
    with Job(2) as job:
        for case in itertools.product((0, 1), range(3), sizes):
            job.run(call_when_short, *case)


def call_before_word_of_the_failure(rank):
    tell = Connection.tell

    def tell_all_but_that(self, envelope):
        if not isinstance(envelope, wire.StreamFailed):
            tell(self, envelope)

    with mock.patch.object(Connection, "tell", tell_all_but_that):
        for left in range(3):
            call_when_short(rank, 0, left, 1 << 20)


def test_a_stream_that_the_receiver_has_closed_is_not_used_again():
    with Job(2) as job:
        job.run(call_before_word_of_the_failure)


def fork_and_look(rank):
    class Owner:
        is_closed = False

        def close(self):
            self.is_closed = True

    forks.close_in_child(kept := Owner())
    forks.close_in_child(dropped := Owner())
    watch = weakref.ref(dropped)
    del dropped
    assert watch() is None
    listener, address = sockets.listen_tcp("127.0.0.1")
    caller = sockets.dial_tcp(address)
    select.select([listener], [], [], 10)
    made = [listener, caller, sockets.accept(listener)]
    if (child := os.fork()) == 0:
        os._exit(0 if kept.is_closed and all(sock.fileno() < 0 for sock in made) else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert not kept.is_closed and caller.send(b"!") == 1


def test_sockets_and_their_owners_are_closed_in_a_forked_child(alone):
    alone.run(fork_and_look)
