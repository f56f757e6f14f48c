"""The shared secret, the key file that stands in for it on one machine, and the keys they give."""

from __future__ import annotations

import hashlib
import hmac
import os
import secrets
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import zmq
from zmq.utils import z85

from anyshard.errors import InvalidTypeError, InvalidValueError, tolerating


class Keys:
    """What is derived from `secret`, else from `ANYSHARD_SECRET`, else from the user's key file."""

    def __init__(self, secret: str | bytes | None = None) -> None:
        if secret is not None and not isinstance(secret, str | bytes):
            raise InvalidTypeError(f"secret must be str or bytes: got {type(secret).__name__}")
        if secret is not None and not secret:
            raise InvalidValueError("secret is empty: pass a long random string, or None")
        self.source = "secret=" if secret else "ANYSHARD_SECRET"
        secret = secret or os.environ.get("ANYSHARD_SECRET")
        self.is_local = not secret  # no other machine has the key file
        if not secret:
            path = _key_file()
            self.source, secret = f"the key file {path}", _read_key(path)
        # scrypt makes each guess at a weak secret cost about 50 ms and 16 MiB.
        self._root = hashlib.scrypt(os.fsencode(secret), salt=b"anyshard 1", n=1 << 14, r=8, p=1)
        self.listener_secret = z85.encode(self.sign(b"listener"))
        self.listener_public = zmq.curve_public(self.listener_secret)
        self.caller_secret = z85.encode(self.sign(b"caller"))
        self.caller_public = zmq.curve_public(self.caller_secret)

    def sign(self, data: bytes) -> bytes:
        return hmac.digest(self._root, data, "sha256")


def _key_file() -> Path:
    """In the user's configuration folder or, where that can't be written, the temporary one."""
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    folders = [Path(home, "anyshard"), Path(tempfile.gettempdir(), f"anyshard-{os.geteuid()}")]
    for folder in folders:
        with tolerating(OSError):
            if folder.is_absolute():
                _create_key(folder / "key")
                return folder / "key"
    raise InvalidValueError(
        f"can't make a key file in {folders[0]} or {folders[1]}: set ANYSHARD_SECRET instead"
    )


def _create_key(path: Path) -> None:
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # its mode is 600
            draft.write(secrets.token_hex(32) + "\n")
            draft.flush()
            with suppress(FileExistsError):  # of workers that start together, one wins
                os.link(draft.name, path)


def _read_key(path: Path) -> bytes:
    remedy = "delete it, and a new one is made; or set ANYSHARD_SECRET"
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            if status.st_uid != os.geteuid() or status.st_mode & 0o077:
                raise InvalidValueError(
                    f"the key file {path} must be yours alone, but it has mode "
                    f"{stat.S_IMODE(status.st_mode):o} and owner {status.st_uid}: {remedy}"
                )
            key = (file.read(4096) or b"").strip()
    except OSError as error:
        raise InvalidValueError(f"can't read the key file {path} ({error}): {remedy}") from None
    if len(key) < 32:
        raise InvalidValueError(f"the key file {path} is too short to be a key: {remedy}")
    return key
