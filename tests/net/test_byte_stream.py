"""The ways past ZeroMQ: encrypted streams, direct reads, and shortcuts within a host."""

import math
import queue
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest

from anyshard.net import byte_stream
from anyshard.net.byte_stream import StreamEndpoint
from anyshard.net.secure_channel import FRAME_BYTES, Channel
from anyshard.runtime import processes
from tests.support.rpc_jobs import SECRET, eventually

PEER, KEY = SimpleNamespace(gone=None), bytes(range(32))
TEXT = b"a tensor's bytes" * 64


def sealed(key):
    """A stream, and the socket at its other end."""
    ours, theirs = socket.socketpair()
    return byte_stream._EncryptedStream(ours, b"", PEER, key), theirs


def test_an_encrypted_stream_hides_its_bytes_and_refuses_altered_ones():
    writer, tap = sealed(KEY)
    writer.write([memoryview(TEXT)] * 2, math.inf)
    first, second = (tap.recv(len(TEXT) + 16) for _ in range(2))
    assert b"tensor" not in first + second and first != second
    flipped = bytes([first[0] ^ 1]) + first[1:]
    for key, data in [(KEY, first), (KEY, flipped), (KEY, second), (bytes(32), first)]:
        reader, feed = sealed(key)
        feed.sendall(data)
        if (key, data) == (KEY, first):
            reader.read([out := memoryview(bytearray(len(TEXT)))], math.inf)
            assert out == TEXT
        else:
            with pytest.raises(ConnectionAbortedError, match="altered"):
                reader.read([memoryview(bytearray(len(TEXT)))], math.inf)
        reader.close(), feed.close()
    writer.close(), tap.close()


@pytest.fixture
def ring():
    endpoint = StreamEndpoint("127.0.0.1")
    writer = endpoint.dial(PEER, endpoint.unix_address, "", False)
    yield writer, (reader := endpoint.claim(PEER, writer.token, b""))
    writer.close(), reader.close(), endpoint.close()


@pytest.mark.parametrize("is_allowed", [True, False])
def test_large_messages_are_read_directly_where_that_is_allowed(ring, is_allowed):
    (writer, reader), data = ring, [memoryview(TEXT * count) for count in (9000, 0, 1)]
    with (
        mock.patch.object(processes.Process, "is_readable", return_value=is_allowed),
        ThreadPoolExecutor() as pool,
    ):
        for _ in range(2):
            writing = pool.submit(writer.write, data, time.monotonic() + 20)
            reader.read(out := [memoryview(bytearray(len(each))) for each in data], math.inf)
            assert writing.result() is None and out == data
    assert (writer._ours < 1000) == is_allowed


def test_a_direct_read_fails_if_the_sender_has_stopped_waiting(ring):
    writer, reader = ring
    with pytest.raises(TimeoutError):
        writer.write([buffer := memoryview(bytearray(4 << 20))], 0)
    writer.close()
    with pytest.raises(OSError):
        reader.read([memoryview(bytearray(len(buffer)))], math.inf)


@pytest.mark.parametrize("transport", ["auto", "c10d"])
def test_frames_keep_their_order_as_they_move_to_a_shortcut_and_as_it_closes(
    transport, monkeypatch
):
    monkeypatch.setenv("ANYSHARD_TRANSPORT", transport)
    inbox, may_read = queue.SimpleQueue(), threading.Event()
    messages = [bytes([index % 256]) * (FRAME_BYTES * (index % 3) + 1) for index in range(60)]

    def take(peer, message):
        inbox.put(bytes(message))
        if inbox.qsize() == 40:  # so that the sender has frames left when it closes
            may_read.wait(0.3)

    with Channel(take, lambda peer: inbox.put(peer.gone), secret=SECRET) as listener:
        with Channel(print, secret=SECRET, uses_unix_sockets=True) as caller:
            peer = caller.connect(listener.listen("tcp://127.0.0.1:0"))
            for index, message in enumerate(messages):
                peer.send(message)
                if index == 30:
                    eventually(lambda: inbox.qsize() == 31 and not peer._offered)
            assert (peer._unix is not None) == (transport == "auto")
        assert [inbox.get(timeout=20) for _ in range(61)] == [*messages, "it closed the connection"]
