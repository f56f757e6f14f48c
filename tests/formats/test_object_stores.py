"""Object stores: a real S3 server, and a link to it that can fail."""

import itertools
import json
import multiprocessing
import os
import secrets
import signal
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import obstore
import pytest
import torch
from safetensors.torch import save_file

import anyshard as ash
from anyshard.cli import main
from anyshard.formats.data_files import DataFile
from anyshard.formats.safetensors import Writer
from anyshard.formats.storage import as_place, bucket, read_whole, storage_of
from anyshard.formats.storage.credentials import store_options
from anyshard.formats.transactions.bucket import BucketTransaction
from tests.support import s3
from tests.support.damaged_checkpoints import FIXTURES, uniform, value_at
from tests.support.foreign_files import TENSORS, assert_same
from tests.support.hub_models import assert_same_model, tiny
from tests.support.jobs import DIED, Job
from tests.support.managed_runs import keep_the_last
from tests.support.tensors import ramp, sliced, world_mesh

integration = pytest.mark.integration


@pytest.fixture(scope="module")
def server():
    if not s3.WEED.exists():
        pytest.fail("these tests need SeaweedFS, which `make test-integrations` installs")
    with s3.Server() as started:
        yield started


@pytest.fixture
def url(server, monkeypatch):
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    return f"s3://tests/{secrets.token_hex(4)} é/latest"


@pytest.fixture(scope="module")
def job(server):
    with Job(3, env=server.env) as started:
        yield started


def names(url):
    return storage_of(url).names(url)


def upload(folder, url):
    for file in Path(folder).iterdir():
        storage_of(url).put(f"{url}/{file.name}", file.read_bytes())


def download(url, folder):
    for name in names(url):
        (folder / name).write_bytes(read_whole(f"{url}/{name}", 1 << 30))
    return folder


def test_a_url_is_never_taken_for_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for given in (Path("s3://bucket") / "run", "s3://bucket//run/", "S3://bucket/run"):
        assert as_place(given) == "s3://bucket/run"
    for given in (Path("s3://b/run").absolute(), Path("gcs://b/run"), "s3://", "az://b/../c"):
        with pytest.raises(ash.AnyshardError, match=r"URL|must be like"):
            ash.save({}, given)
    assert not os.listdir()


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_a_store_that_is_out_of_reach_is_named(scheme, monkeypatch):
    monkeypatch.setenv("ANYSHARD_TIMEOUT", "1")
    run = ash.CheckpointManager(f"{scheme}://bucket/run", signals=())
    for call in (lambda: run.save(1, {}), run.load):
        with pytest.raises(
            ash.CheckpointError, match=rf"{scheme}://bucket/run.*127\.0\.0\.1.*refused"
        ):
            call()


def test_the_keys_and_the_endpoint_of_an_aws_profile(tmp_path, monkeypatch):
    """It only reads the settings, and makes no client."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_ENDPOINT_URL", "AWS_REGION"):
        monkeypatch.delenv(name)
    with pytest.raises(ash.CheckpointError, match="no AWS credentials"):
        store_options("s3")
    (tmp_path / "keys").write_text("[lab]\naws_access_key_id = a\naws_secret_access_key = b%\n")
    (tmp_path / "config").write_text(f"[profile lab]\nregion = r\nendpoint_url = {s3.NOWHERE}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    config, client = store_options("s3")
    keys = config.pop("credential_provider")()
    assert (keys["access_key_id"], keys["secret_access_key"]) == ("a", "b%")
    assert (config, client) == ({"endpoint": s3.NOWHERE, "region": "r"}, {"allow_http": True})
    monkeypatch.setenv("AWS_PROFILE", "other")
    with pytest.raises(ash.CheckpointError, match=r"profile \(other\) could not be found"):
        store_options("s3")


def round_trip(rank, url):
    mesh, full = world_mesh(), ramp(3001, 4000)
    state = {"w": sliced(full, mesh, ash.Shard(0)), "rng": ash.PerRank(ramp(2) + rank), "step": 1}
    state |= {f"small{n}": ramp(3) + n for n in range(200)}
    ash.save(uniform(0, mesh), url)
    ash.async_save(state, Path(url), max_buffer_bytes=1 << 20).result()
    for placement in (ash.Shard(0), ash.Shard(1), ash.Flat()):
        into = {"w": sliced(torch.zeros_like(full), mesh, placement)}
        into |= {f"small{n}": torch.zeros(3) for n in range(200)}
        with mock.patch.object(obstore, "get", wraps=obstore.get) as get:
            loaded = ash.load(url, into=into, max_buffer_bytes=16 << 20)
        ranges = [call.kwargs["options"]["range"] for call in get.mock_calls]
        assert len(ranges) < 100 and max(stop - start for start, stop in ranges) <= 1 << 20
        assert sum(stop - start for start, stop in ranges) < 1.2 * full.nbytes / 3
        assert into["w"].full_tensor().equal(full) and into["small199"].equal(ramp(3) + 199)
        assert loaded["rng"].equal(ramp(2) + rank)


@integration
def test_a_round_trip_reads_only_ranges_and_only_its_own(job, url):
    job.run(round_trip, url)
    assert len(names(url)) == 4
    largest = max(sizes := storage_of(url).sizes(url), key=sizes.get)
    assert "-" in storage_of(url).version(f"{url}/{largest}")["e_tag"]  # it came in parts
    with pytest.raises(FileNotFoundError, match="latest/other"):
        ash.load(f"{url}/other")


@integration
def test_a_run_is_kept_in_a_bucket(server, url):
    with Job(2, env=server.env) as job:
        job.run(keep_the_last, url)
    kept = [step for step in names(url) if names(f"{url}/{step}")]
    assert kept == [f"step-{step:08d}" for step in (50, 100, 1000)]


def export_and_load(rank, url, size):
    ash.export(ash.fully_shard(tiny("MixtralForCausalLM")), url, max_shard_size=size)
    assert_same_model(ash.from_pretrained(url), tiny("MixtralForCausalLM"))


@integration
@pytest.mark.parametrize("sizes", [("5GB", "30KB"), ("20KB", "30KB"), ("30KB", "5GB")])
def test_an_export_replaces_the_last_and_transformers_opens_it(job, url, sizes, tmp_path):
    for size in sizes:
        job.run(export_and_load, url, size)
    model = tiny("MixtralForCausalLM")
    assert_same_model(type(model).from_pretrained(download(url, tmp_path)), model)
    assert len(names(url)) == (4 if size == "5GB" else 6)


@integration
@pytest.mark.parametrize("sizes", list(itertools.product((1, 1000), repeat=3)))
def test_an_export_within_another_leaves_one_whole_model(url, sizes):
    def export(value, size):
        ash.export({"a": ramp(2) + value, "b": ramp(2) + value}, url, max_shard_size=size)

    def late(transaction, model, real=BucketTransaction.commit_model):
        with mock.patch.object(BucketTransaction, "commit_model", real):
            export(20, sizes[2])
        real(transaction, model)

    export(0, sizes[0])
    with mock.patch.object(BucketTransaction, "commit_model", late), suppress(ash.CheckpointError):
        export(10, sizes[1])
    loaded = ash.load(url)
    assert loaded["a"].equal(loaded["b"]) and loaded["a"][0] in (11, 21)


@integration
def test_an_export_that_cannot_delete_the_file_that_outranks_it_says_so(url):
    ash.export(TENSORS, url)
    with (
        mock.patch.object(obstore, "delete"),
        pytest.raises(ash.CheckpointError, match="not deleted"),
    ):
        ash.export(TENSORS, url, max_shard_size=1)


@integration
def test_every_format_and_command(url, tmp_path, capsys):
    import torch.distributed.checkpoint as dcp

    def run(*words, code=0):
        with pytest.raises(SystemExit) as caught:
            main([*map(str, words), "--json"])
        assert caught.value.code == code
        return json.loads(capsys.readouterr().out)

    dcp.save(TENSORS, checkpoint_id=tmp_path, no_dist=True)
    torch.save(TENSORS, tmp_path / "m.pt"), save_file(TENSORS, tmp_path / "m.safetensors")
    upload(tmp_path, url)
    for place in (url, f"{url}/m.pt", f"{url}/m.safetensors"):
        assert_same(ash.load(place), TENSORS)
    for fixture in FIXTURES:
        upload(fixture, old := f"{url}/{fixture.name}")
        assert run("verify", old)["checksums"] and run("diff", old, fixture)["same"]
    run("convert", old, new := f"{url}/new")
    assert run("diff", new, fixture)["same"] and run("inspect", new)["values"]["values.step"] == 7
    run("convert", f"{url}/m.pt", f"{url}/hf", "--to", "hf", "--max-shard-size", 10)
    assert_same(ash.load(f"{url}/hf"), TENSORS)
    file = f"{new}/{names(new)[0]}"
    storage_of(url).put(file, read_whole(file, 1 << 20)[:-1])
    assert f"{file} is truncated" in run("verify", new, code=1)["problems"][0]
    storage_of(url).remove([file])
    with pytest.raises(FileNotFoundError, match=os.path.basename(file)):
        ash.load(new)


def save_and_die(rank, url, victim, owner, name, after):
    """The victim is killed at its first call of a method, before it or after."""
    real = getattr(owner, name)

    def fatal(*args, **kwargs):
        if after:
            real(*args, **kwargs)
        os.kill(os.getpid(), signal.SIGKILL)

    with mock.patch.object(owner, name, fatal if rank == victim else real), suppress(ash.PeerError):
        ash.save(uniform(2, world_mesh()), url)


@integration
@pytest.mark.parametrize("old", [1, None])
@pytest.mark.parametrize(
    "victim, owner, name, after, is_new",
    [
        (1, Writer, "write", True, False),
        (1, DataFile, "write", True, False),
        (0, BucketTransaction, "_swap", False, False),
        (0, BucketTransaction, "_swap", True, True),
    ],
)
def test_a_kill_leaves_a_whole_checkpoint_and_the_next_save_clears_up(
    server, url, old, victim, owner, name, after, is_new
):
    if old:
        ash.save(uniform(old), url)
    with Job(2, env=server.env) as job:
        assert job.run(save_and_die, url, victim, owner, name, after, may_die=True)[victim] == DIED
    assert (value_at(url) if "anyshard.json" in names(url) else None) == (2 if is_new else old)
    ash.save(uniform(3), url)
    assert value_at(url) == 3 and len(names(url)) == 2


def race(rank, url):
    state = uniform(rank)
    ash.barrier()
    try:
        ash.save(state, url, group=ash.LOCAL)
    except ash.CheckpointError as error:
        assert "another save" in str(error)
        return None
    return rank


@integration
def test_of_racing_saves_one_wins_and_the_others_say_so(job, url):
    rounds = []
    for _ in range(12):
        rounds.append(job.run(race, url))
        assert value_at(url) in rounds[-1] and len(names(url)) == 2
    assert any(None in winners for winners in rounds)


@integration
def test_a_commit_whose_answer_is_lost_counts_and_keeps_its_files(url):
    put = bucket.Bucket.put

    def twice(*args):
        put(*args), put(*args)

    ash.save(uniform(1), url)
    with mock.patch.object(bucket.Bucket, "put", twice):
        ash.save(uniform(2), url)
    assert value_at(url) == 2 and len(names(url)) == 2


class FlakyLink:
    """Passes requests on to the server, but cuts every third connection after some bytes."""

    def __init__(self, port):
        self._port, self.cuts = port, 0
        self.listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            for number in range(1000):
                ends = (
                    self.listener.accept()[0],
                    socket.create_connection(("127.0.0.1", self._port)),
                )
                room = 300_000 if number % 3 == 0 else float("inf")
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._pass, args=(*pair, room), daemon=True).start()

    def _pass(self, source, target, room):
        with suppress(OSError):
            while (data := source.recv(1 << 16)) and (room := room - len(data)) > 0:
                target.sendall(data)
        self.cuts += room <= 0
        for end in (source, target):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()


@integration
def test_cut_connections_are_retried(server, url, monkeypatch):
    state = {"w": ramp(3000, 2000)}
    for call in (lambda: ash.save(state, url), lambda: assert_same(ash.load(url), state)):
        with (link := FlakyLink(server.port)).listener as listener:
            monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
            call()
        assert link.cuts


def save_while_it_stops(rank, url, pid):
    def stop(done, total):
        if done and not rank:
            os.kill(pid, signal.SIGSTOP)

    state, start = {"w": sliced(ramp(4000, 4000), world_mesh(), ash.Shard(0))}, time.monotonic()
    with pytest.raises(ash.CheckpointError, match=r"cannot write s3://.*\.safetensors.*unchanged"):
        ash.save(state, url, progress=stop)
    return time.monotonic() - start


@integration
def test_a_server_that_stops_in_mid_save_is_named_and_the_old_checkpoint_stays(server, url):
    ash.save(uniform(1), url)
    with Job(2, env={**server.env, "ANYSHARD_TIMEOUT": "8"}) as job:
        try:
            assert max(job.run(save_while_it_stops, url, server.process.pid)) < 16
        finally:
            server.resume()
    assert value_at(url) == 1
    ash.save(uniform(3), url)
    assert value_at(url) == 3 and len(names(url)) == 2


@integration
def test_a_wrong_key_is_named_and_not_shown(url, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    for call in (lambda: ash.save({}, url), lambda: ash.load(url)):
        with pytest.raises(ash.CheckpointError, match=r"s3://tests/.*403") as caught:
            call()
        assert "not-the-secret" not in str(caught.value)


def refuse_in_a_child(url):
    with pytest.raises(ash.CheckpointError, match="forked"):
        ash.load(url)


def use_and_fork(rank, url):
    ash.save({}, url)
    (
        child := multiprocessing.get_context("fork").Process(target=refuse_in_a_child, args=(url,))
    ).start()
    child.join(20), child.kill()
    return child.exitcode


@integration
def test_a_forked_child_gets_an_error_where_it_would_hang(server, url):
    with Job(1, backend=None, env=server.env) as job:
        assert job.run(use_and_fork, url) == [0]
