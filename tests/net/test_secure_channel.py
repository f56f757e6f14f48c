"""The authenticated channel, and its secret."""

import ctypes
import os
import queue
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import zmq

from anyshard.errors import PeerError, PeerTimeoutError
from anyshard.net import secure_channel
from anyshard.net.keys import Keys
from anyshard.net.secure_channel import FRAME_BYTES, WINDOW, AuthenticationError, Channel
from tests.support.jobs import Job

ANY_PORT = "tcp://127.0.0.1:0"


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("ANYSHARD_SECRET", raising=False)


class End(Channel):
    """A channel whose events are queued: a message, or None for a peer that has gone."""

    def __init__(self, secret="s", **options):
        self.events = events = queue.SimpleQueue()
        super().__init__(
            lambda peer, data: events.put((peer, bytes(data))),
            lambda peer: events.put((peer, None)),
            secret=secret,
            **options,
        )

    def next(self):
        return self.events.get(timeout=20)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return f"tcp://127.0.0.1:{sock.getsockname()[1]}"


def test_messages_of_every_size_go_both_ways_and_come_before_the_goodbye():
    sizes = [0, 1, FRAME_BYTES, FRAME_BYTES + 1, 2 * FRAME_BYTES, 3 << 20]
    with End() as server, End() as client:
        ours = client.connect(server.listen(ANY_PORT))
        for data in map(os.urandom, sizes):
            ours.send(data[:7], memoryview(data)[7:], b"")
            theirs, got = server.next()
            theirs.send(got)
            assert client.next() == (ours, data)
        theirs.send(b"last")
        theirs.close()
        assert [client.next(), client.next()] == [(ours, b"last"), (ours, None)]
        assert server.next() == (theirs, None)
        with pytest.raises(PeerError, match="has gone"):
            ours.send(b"")


def test_threads_keep_their_order_past_the_window():
    count = WINDOW // 2

    def send(thread):
        for index in range(count):
            peer.send(bytes([thread]), b"%08d" % index, bytes(200_000 * (index % 300 == 0)))

    with End() as server, End() as client, ThreadPoolExecutor(4) as pool:
        peer = client.connect(server.listen(ANY_PORT))
        list(pool.map(send, range(4)))
        got = [server.next()[1] for _ in range(4 * count)]
    for thread in range(4):
        assert [int(data[1:9]) for data in got if data[0] == thread] == list(range(count))


def test_a_full_queue_times_out_and_recovers():
    go = threading.Event()
    with Channel(lambda *_: go.wait(20), secret="s") as server, End() as client:
        peer = client.connect(server.listen(ANY_PORT))
        with pytest.raises(PeerTimeoutError, match="queue is full"):
            for _ in range(WINDOW + 1):
                peer.send(b"", timeout=0.1)
        go.set()
        peer.send(b"")


def test_a_listener_may_come_late_and_restart_on_its_port():
    address = free_address()
    with End() as client, ThreadPoolExecutor(1) as pool:
        with pytest.raises(PeerTimeoutError, match=address):
            client.connect(address, timeout=0.1)
        for _ in range(2):
            connecting = pool.submit(client.connect, address)
            with End() as server:
                assert server.listen(address) == address
                with pytest.raises(ValueError, match="in use"):
                    server.listen(address)
                (peer := connecting.result()).send(b"hello")
                assert server.next()[1] == b"hello"
            assert client.next() == (peer, None)


def test_a_wrong_secret_is_an_error_for_its_owner_alone():
    with End() as server, End("other") as stranger, End() as client:
        address = server.listen(ANY_PORT)
        with pytest.raises(AuthenticationError, match="ANYSHARD_SECRET"):
            stranger.connect(address, timeout=600)
        client.connect(address).send(b"first")
        assert server.next()[1] == b"first"


def test_knowing_the_listeners_public_key_is_not_enough():
    with End() as server, End() as client:
        client.keys.caller_public, client.keys.caller_secret = zmq.curve_keypair()
        with pytest.raises(AuthenticationError):
            client.connect(server.listen(ANY_PORT))


@pytest.mark.parametrize("frame", [b"\x77", b"\x03piece", b"\x02" + b"\xff" * 8, b"\x01" * 200])
def test_a_malformed_frame_drops_only_that_peer(frame):
    with End(max_message_bytes=100) as server, End() as client:
        address = server.listen(ANY_PORT)
        bad, good = client.connect(address), client.connect(address)
        bad._put(frame)
        dropped, message = server.next()
        assert message is None and "dropped" in dropped.gone
        assert client.next() == (bad, None)
        good.send(b"fine")
        theirs, _ = server.next()
        with pytest.raises(ValueError, match="101 bytes"):
            theirs.send(bytes(101))


def visit(rank, address, listens):
    secure_channel.SILENCE = 1.0
    with End() as end:
        if listens:
            end.listen(address)
            peer, _ = end.next()
        else:
            peer = end.connect(address)
        peer.send(b"busy")
        ctypes.PyDLL(None).usleep(1_600_000)  # with the GIL held
        peer.send(b"done")
        time.sleep(60)


@pytest.mark.parametrize(
    ("listens", "how"), [(False, signal.SIGKILL), (True, signal.SIGKILL), (False, signal.SIGSTOP)]
)
def test_a_busy_peer_stays_and_a_dead_one_goes(listens, how, monkeypatch):
    monkeypatch.setattr(secure_channel, "SILENCE", 1.0)
    with End() as end, Job(1, backend=None) as job:
        address = free_address() if listens else end.listen(ANY_PORT)
        job.start(visit, address, listens)
        if listens:
            end.connect(address).send(b"")
        (peer, first), (_, second) = end.next(), end.next()
        assert (first, second) == (b"busy", b"done")
        os.kill(job.processes[0].pid, how)
        assert end.next() == (peer, None) and "lost" in peer.gone


def test_without_a_secret_there_is_a_private_key_file_and_only_loopback(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        server, client = pool.map(End, [None, None])
    with server, client:
        client.connect(server.listen("tcp://localhost:0")).send(b"hi")
        assert server.next()[1] == b"hi"
        with pytest.raises(ValueError, match="without a secret"):
            server._permitted(secure_channel.Address.parse("tcp://*:0"), "listen on")
        with pytest.raises(ValueError, match="looks like"):
            server.listen("127.0.0.1:80")
    (key,) = (tmp_path / "anyshard").iterdir()
    assert key.stat().st_mode & 0o777 == 0o600
    key.chmod(0o644)
    with pytest.raises(ValueError, match="mode 644"):
        Keys()


def test_the_argument_comes_before_the_variable(monkeypatch, tmp_path):
    monkeypatch.setenv("ANYSHARD_SECRET", "a")
    assert Keys().caller_public == Keys(b"a").caller_public != Keys("b").caller_public
    assert not list(tmp_path.iterdir())
    with pytest.raises(ValueError, match="empty"):
        Keys("")
