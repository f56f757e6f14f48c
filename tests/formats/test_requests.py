"""What anyshard asks of an object store and of the hub, and with which keys, on mock servers."""

import json
import os
import time
from unittest import mock

import pytest
import torch
from safetensors.torch import save

import anyshard as ash
from anyshard.formats.storage import storage_of
from tests.support import s3
from tests.support.hub_models import tiny
from tests.support.jobs import Job
from tests.support.tensors import ramp
from tests.support.web import MockHub, MockS3


@pytest.fixture
def store(monkeypatch):
    with MockS3() as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server


def use_a_profile(monkeypatch, folder, config=""):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    (folder / "config").write_text(config)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(folder / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(folder / "keys"))


def test_saves_go_on_when_a_profiles_keys_rotate(store, tmp_path, monkeypatch):
    use_a_profile(monkeypatch, tmp_path)
    run = ash.CheckpointManager("s3://bucket/run", signals=())
    for step in range(3):
        store.key = f"key{step}"
        keys = f"aws_access_key_id = {store.key}\naws_secret_access_key = s\naws_session_token = t"
        (tmp_path / "keys").write_text(f"[default]\n{keys}\n")
        run.save(step, {"w": ramp(3) + step})
    assert run.load()["w"].tolist() == (ramp(3) + 2).tolist()


def test_a_default_profile_that_runs_a_program_for_its_keys(store, tmp_path, monkeypatch):
    def write_keys():
        keys = {"AccessKeyId": store.key, "SecretAccessKey": "s", "Version": 1}
        soon = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 60))
        (tmp_path / "keys.json").write_text(json.dumps({**keys, "Expiration": soon}))

    use_a_profile(
        monkeypatch, tmp_path, f"[default]\ncredential_process = cat {tmp_path}/keys.json"
    )
    for store.key in ("first", "second"):
        write_keys()
        ash.save({"w": ramp(3)}, "s3://bucket/run")
    os.remove(tmp_path / "keys.json")
    with pytest.raises(ash.CheckpointError, match="credentials"):
        ash.load("s3://bucket/run")


class _Pod(MockS3):
    def answer(self, request, path, query, body):
        if path != "/identity":
            return super().answer(request, path, query, body)
        keys = {"AccessKeyId": self.key, "SecretAccessKey": "s", "Token": "t"}
        return 200, {}, json.dumps({**keys, "Expiration": "2100-01-01T00:00:00Z"}).encode()


def test_a_profile_with_only_a_region_leaves_the_keys_to_the_pod(tmp_path, monkeypatch):
    use_a_profile(monkeypatch, tmp_path, "[profile lab]\nregion = us-east-1")
    with _Pod() as pod:
        monkeypatch.setenv("AWS_PROFILE", "lab")
        monkeypatch.setenv("AWS_ENDPOINT_URL", pod.url)
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{pod.url}/identity")
        ash.save({"w": ramp(3)}, "s3://bucket/run")
        assert "run/anyshard.json" in pod.files


@pytest.mark.parametrize("size", [6 << 20, 30 << 20])
@pytest.mark.parametrize("cause", [KeyboardInterrupt, ash.CheckpointError])
def test_a_failed_upload_is_aborted(store, cause, size):
    store.refuses_parts, url = cause is ash.CheckpointError, "s3://bucket/file"
    with pytest.raises(cause), storage_of(url).create(url, size, 1 << 20) as write:
        for _ in range(size >> 20):
            write(memoryview(bytes(1 << 20)))
        if cause is KeyboardInterrupt:
            raise cause
    assert store.requests and not store.uploads and not store.files


def hub_style_folder(shards, folder="model"):
    names = [f"model-{n + 1:05d}-of-{shards:05d}.safetensors" for n in range(shards)]
    files = {name: save({f"w{n}": ramp(4) + n}) for n, name in enumerate(names)}
    index = {"weight_map": {f"w{n}": name for n, name in enumerate(names)}}
    files["model.safetensors.index.json"] = json.dumps(index).encode()
    return {f"{folder}/{name}": data for name, data in files.items()}


def load_one_tensor(rank, url):
    ash.load(url, into=(into := {} if rank else {"w3": torch.zeros(4)}), strict=False)
    assert rank or torch.equal(into["w3"], ramp(4) + 3)


@pytest.mark.parametrize("name", ["", "/model.safetensors.index.json"])
def test_requests_to_open_a_folder_grow_with_its_shards_alone(store, name):
    store.files, counts = hub_style_folder(20), []
    for size in (2, 4):
        with Job(size, env=s3.variables(store.url)) as job:
            store.requests.clear()
            job.run(load_one_tensor, f"s3://bucket/model{name}")
            counts.append(len(store.requests))
    assert counts[0] == counts[1] <= 20 + 12


def load_everything(rank, url):
    return {key: value.tolist() for key, value in ash.load(url).items()}


def test_a_rank_that_may_not_read_the_store_is_still_served(store):
    store.files = hub_style_folder(3)
    keys = [s3.variables(store.url), s3.variables(store.url) | {"AWS_ACCESS_KEY_ID": "other"}]
    expected = {f"w{n}": (ramp(4) + n).tolist() for n in range(3)}
    for order in (keys, keys[::-1]):
        with Job(2, env=order.__getitem__) as job:
            assert job.run(load_everything, "s3://bucket/model") == [expected] * 2


def test_ranks_whose_stores_differ_do_not_share_headers(store):
    store.files = hub_style_folder(3)
    name = "model/model-00001-of-00003.safetensors"
    with MockS3(store.files | {name: save({"w0": -ramp(4)})}) as other:
        variables = [s3.variables(each.url) for each in (store, other)]
        with Job(2, env=variables.__getitem__) as job:
            job.run(raise_in_a_load, "s3://bucket/model", "not the same on all hosts")


def raise_in_a_load(rank, location, text):
    with pytest.raises(ash.AnyshardError, match=text):
        ash.load(location)


def use_the_hub(rank, urls, cache):
    """The hub's library reads its variables at import, and the ranks have imported it."""
    from huggingface_hub import constants, hf_api

    url = os.environ["HF_ENDPOINT"] = urls[rank]
    constants.ENDPOINT = hf_api.api.endpoint = url
    constants.HUGGINGFACE_CO_URL_TEMPLATE = url + "/{repo_id}/resolve/{revision}/{filename}"
    constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = str(cache), False
    constants.HF_HUB_DISABLE_TELEMETRY = True


def count_downloads(rank, location, text):
    from anyshard.formats import hub

    with mock.patch.object(hub, "download", wraps=hub.download) as download:
        if text:
            raise_in_a_load(rank, location, text)
        else:
            assert load_everything(rank, location) == {"w": ramp(4).tolist()}
    return download.call_count


@pytest.mark.parametrize(
    ("refusal", "text"),
    [((401, "GatedRepo"), r"o/m is gated.*HF_TOKEN"), ((403, ""), "403.*HF_TOKEN")],
)
def test_a_refusal_by_the_hub_is_not_tried_again(refusal, text, tmp_path):
    with MockHub({"model.safetensors": save({"w": ramp(4)})}) as hub, Job(3) as job:
        hub.refusal = refusal
        job.run(use_the_hub, [hub.url, f"{hub.url}/.", hub.url], tmp_path)
        assert job.run(count_downloads, "o/m", text) == [1, 0, 0]


def test_if_the_first_rank_cannot_reach_the_hub_one_rank_of_each_other_host_tries(tmp_path):
    with MockHub({"model.safetensors": save({"w": ramp(4)})}) as hub, Job(4) as job:
        job.run(use_the_hub, [s3.NOWHERE, s3.NOWHERE, hub.url, hub.url], tmp_path)
        assert job.run(count_downloads, "o/m", "") == [1, 0, 1, 0]


def test_a_folder_or_a_file_within_a_repository(tmp_path):
    files = {"unet/diffusion_pytorch_model.safetensors": save({"w": ramp(4)})}
    files |= {"model.safetensors": save({"root": ramp(4)}), **hub_style_folder(2, "text")}
    with MockHub(files) as hub, Job(1) as job:
        job.run(use_the_hub, [hub.url], tmp_path)
        for path, keys in [
            ("unet", ["w"]),
            ("unet/diffusion_pytorch_model.safetensors@main", ["w"]),
            ("text", ["w0", "w1"]),
        ]:
            assert list(job.run(load_everything, f"hf://o/m/{path}")[0]) == keys
        job.run(raise_in_a_load, "hf://o/m/vae", "o/m/vae .* has none of")
    assert not any(path.endswith("0/model.safetensors") for _, path, _ in hub.requests)


def from_pretrained(rank, **options):
    return ash.from_pretrained("o/m", **options).config._attn_implementation


def refuse_options(rank):
    for name, text in (("token", "HF_TOKEN"), ("device_map", "takes device_map")):
        with pytest.raises(TypeError, match=text):
            from_pretrained(rank, **{name: "x"})


def test_from_pretrained_checks_its_options_before_it_downloads(tmp_path):
    tiny("LlamaForCausalLM").save_pretrained(folder := tmp_path / "saved")
    files = {f"lm/{file.name}": file.read_bytes() for file in folder.iterdir()}
    with MockHub(files) as hub, Job(2) as job:
        job.run(use_the_hub, [hub.url] * 2, tmp_path / "cache")
        job.run(refuse_options)
        assert not hub.requests
        options = {"revision": "v2", "subfolder": "lm", "attn_implementation": "eager"}
        assert job.run(from_pretrained, **options) == ["eager"] * 2
    assert hub.requests[0][1].endswith("/revision/v2")
