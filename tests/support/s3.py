"""A real S3 server on loopback: SeaweedFS, which `make test-integrations` installs."""

import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from obstore.store import S3Store

WEED = Path(__file__).parents[2] / "build/seaweedfs/bin/weed"
CLOUD_PREFIXES = ("AWS_", "GOOGLE_", "AZURE_", "SERVICE_ACCOUNT")
NOWHERE = "http://127.0.0.1:9"
_PORTS = ("s3", "master", "volume", "filer")


def variables(endpoint=NOWHERE):
    """Dummy keys and one endpoint for every cloud. A client with no keys asks a metadata server."""
    account = dict.fromkeys(("private_key", "private_key_id", "client_email"), "")
    return {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "testsecret",
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_METADATA_ENDPOINT": NOWHERE,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "GOOGLE_BASE_URL": endpoint,
        "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(
            {**account, "gcs_base_url": endpoint, "disable_oauth": True}
        ),
        "AZURE_STORAGE_ACCOUNT_NAME": "test",
        "AZURE_STORAGE_ACCOUNT_KEY": "dGVzdA==",
        "AZURE_STORAGE_ENDPOINT": endpoint,
    }


def stay_on_loopback():
    """Puts `variables` in the place of whatever this process knows of real clouds."""
    for name in [name for name in os.environ if name.startswith(CLOUD_PREFIXES)]:
        del os.environ[name]
    os.environ.update(variables())


def _free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


class Server:
    """A context. `env` is what its clients need. It has the bucket "tests"."""

    def __init__(self):
        self._folder, ports = tempfile.TemporaryDirectory(), iter(_free_ports(2 * len(_PORTS)))
        self._ports = {f"{p}.port{kind}": next(ports) for p in _PORTS for kind in ("", ".grpc")}
        self.port = self._ports["s3.port"]
        self.env = variables(f"http://127.0.0.1:{self.port}")

    def __enter__(self):
        folder = self._folder.name
        command = [WEED, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
        command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=200"]
        command += ["-s3.port.iceberg=0", *(f"-{name}={n}" for name, n in self._ports.items())]
        command += [f"-{part}.localSocket={folder}/{part}.sock" for part in ("s3", "filer")]
        with open(f"{folder}/log", "w") as log:
            self.process = subprocess.Popen(
                command, cwd=folder, env={**os.environ, **self.env}, stdout=log, stderr=log
            )
        deadline = time.monotonic() + 60
        while self.process.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    self._warm_up()
                    return self
            time.sleep(0.1)
        text = Path(folder, "log").read_text()[-3000:]
        self.__exit__()
        raise RuntimeError(f"SeaweedFS did not start:\n{text}")

    def _warm_up(self):
        """Its second put takes 20 s. A test's client would retry, and the first try land later."""
        keys = {"access_key_id": "test", "secret_access_key": "testsecret", "region": "us-east-1"}
        store = S3Store(
            "tests",
            endpoint=self.env["AWS_ENDPOINT_URL"],
            client_options={"allow_http": True},
            **keys,
        )
        for _ in range(3):
            store.put("warm-up", bytes(1 << 20))

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()
