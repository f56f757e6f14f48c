"""The server through which ranks read each other's snapshots."""

import re
import socket

import pytest

from anyshard import settings
from anyshard.net.file_server import FileClient, FileServer, LinkError, ServerAddress

DATA = bytes(range(256)) * 20_000


@pytest.fixture(params=["unix", "tcp"])
def address(request, tmp_path):
    (tmp_path / "served").write_bytes(DATA)
    (tmp_path / "private").write_bytes(b"no")
    server = FileServer(str(tmp_path), re.compile("served|absent"), "127.0.0.1")
    yield server.address if request.param == "unix" else server.address._replace(local=None)
    server.close()


def test_it_serves_ranges_and_says_what_is_wrong_with_a_file(address):
    with FileClient() as client:
        client.read_into(address, "served", 300, out := memoryview(bytearray(5)))
        assert out == DATA[300:305]
        with pytest.raises(FileNotFoundError):
            client.read_whole(address, "absent", 10)
        with pytest.raises(PermissionError):
            client.read_whole(address, "private", 10)
        with pytest.raises(OSError, match="cut"):
            client.read_into(address, "served", len(DATA) - 2, out)
        with pytest.raises(OSError, match="limit"):
            client.read_whole(address, "served", 10)
        assert client.read_whole(address, "served", len(DATA)) == DATA


def test_a_caller_without_the_token_gets_nothing(address):
    with FileClient() as client, pytest.raises(LinkError, match="hung up"):
        client.read_whole(address._replace(token=bytes(16)), "served", len(DATA))


def test_a_silent_server_ends_the_wait():
    with socket.create_server(("127.0.0.1", 0)) as silent, FileClient() as client:
        address = ServerAddress(bytes(16), None, *silent.getsockname())
        with settings.temporarily(ANYSHARD_TIMEOUT="0.1"), pytest.raises(LinkError, match="answer"):
            client.read_whole(address, "served", 10)
