"""`vllm serve`: by its routes, from vLLM's own trainer side, under data parallelism, and killed."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest

import anyshard as ash
from anyshard.sync.pull_runner import PullRunner
from tests.engines import models
from tests.engines.programs import assert_server_has, complete, vllm_server
from tests.engines.serving import ENVIRONMENT
from tests.support.jobs import Job

kept = {}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models.model("llama", 0).save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    with vllm_server(folder, tensor_parallel_size=2, skip_tokenizer_init=True) as client:
        yield client


def update(client, **info):
    client.post("/start_weight_update").raise_for_status()
    reply = client.post("/update_weights", json={"update_info": info})
    return reply if reply.is_error else client.post("/finish_weight_update")


def test_the_routes(server):
    with ash.Publisher("tcp://127.0.0.1:0") as publisher:
        info = {"address": publisher.address, "name": "server"}
        server.post("/init_weight_transfer_engine", json={"init_info": info}).raise_for_status()
        late = update(server, timeout=0.1)
        assert late.is_error and "published nothing new" in late.text
        server.post("/start_weight_update").raise_for_status()  # by a trainer that then dies
        for version in (1, 2):
            with publisher.serving(model := models.model("llama", version), version):
                update(server).raise_for_status()
            assert_server_has(server, model)
            assert publisher.subscribers == {"server": version}


def whole_tensors_of(model):
    """A source that vLLM knows only as whole tensors."""
    from vllm.distributed.weight_transfer.base import ModuleSource, WeightSource

    members = (
        {"implements_iter_local": lambda _: False} if hasattr(WeightSource, "iter_local") else {}
    )
    return type("Whole", (ModuleSource,), members)(model)


def local_shards_of(model):
    from vllm.distributed.weight_transfer.base import ModuleSource

    return type("Local", (ModuleSource,), {})(model)


def connect(rank, url, seed, source="module"):
    from torch.distributed.fsdp import fully_shard
    from vllm.distributed.weight_transfer import WeightTransferTrainerFactory
    from vllm.distributed.weight_transfer.base import ModuleSource
    from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
    from vllm.plugins import load_general_plugins

    from anyshard.integrations.vllm.trainer import TrainerInitInfo

    load_general_plugins()
    make = {"module": ModuleSource, "whole": whole_tensors_of, "local": local_shards_of}[source]
    kept["sender"] = WeightTransferTrainerFactory.trainer_init(
        TrainerInitInfo(rank=rank),
        client=HTTPVLLMWeightSyncClient(url),
        source=make(models.sharded(models.model("llama", seed), fully_shard)),
    )


def send(rank):
    kept["sender"].send_weights()


def test_vllms_trainer_side_finds_the_backend(server):
    with Job(2, env=ENVIRONMENT) as trainer:
        for seed, source in enumerate(["module", "whole", "local"], 3):
            trainer.run(connect, str(server.base_url), seed, source)
            trainer.run(send)
            assert_server_has(server, models.model("llama", seed))


def send_and_strike(rank, victim, number, moment):
    """Signals `victim`, a process or a rank, as a pull opens or as its bytes begin to move."""
    from anyshard.sync.joint_job import JointJob

    owner, name = (JointJob, "open") if moment == "open" else (PullRunner, "carry")
    step = getattr(owner, name)

    def striking(*args, **kwargs):
        if rank == victim or (victim > 1 and rank == 0):
            os.kill(os.getpid() if rank == victim else victim, number)
        return step(*args, **kwargs)

    start = time.monotonic()
    with mock.patch.object(owner, name, striking), pytest.raises(ash.PeerError):
        send(rank)
    return time.monotonic() - start


@pytest.mark.parametrize("moment", ["open", "carry"])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_trainer_that_is_killed_leaves_no_mixed_weights_in_use(server, victim, moment):
    url = str(server.base_url)
    with Job(2, env=ENVIRONMENT) as trainer:
        trainer.run(connect, url, 6)
        trainer.run(send)
        trainer.run(connect, url, 7)
        start = time.monotonic()
        trainer.run(send_and_strike, victim, signal.SIGKILL, moment, may_die=True)
        reply = complete(server)
        assert time.monotonic() - start < 10
    if moment == "open":
        assert_server_has(server, models.model("llama", 6))
    else:
        assert reply.is_error


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL], ids=["frozen", "killed"])
def test_the_trainer_raises_if_a_worker_is_lost(server, number):
    """The second ends the server, so these come last."""
    children = psutil.Process(server.process.pid).children(recursive=True)
    worker = next(each for each in children if "Worker" in " ".join(each.cmdline()))
    with Job(2, env=ENVIRONMENT) as trainer:
        trainer.run(connect, str(server.base_url), 8)
        if number == signal.SIGSTOP:
            trainer.run(set_timeout, 5)
        assert max(trainer.run(send_and_strike, worker.pid, number, "carry")) < 10
        if number == signal.SIGSTOP:
            worker.resume()
            assert complete(server).is_error
            trainer.run(set_timeout, 60)
            trainer.run(send_again)
            assert_server_has(server, models.model("llama", 8))


def set_timeout(rank, seconds):
    os.environ["ANYSHARD_TIMEOUT"] = str(seconds)


def send_again(rank):
    ash.barrier()
    send(rank)


@pytest.mark.parametrize("kind", ["llama", "experts"])
def test_data_parallel_engines_all_take_the_version(kind, tmp_path):
    models.model(kind, 0).save_pretrained(tmp_path)
    with (
        vllm_server(tmp_path, data_parallel_size=2, skip_tokenizer_init=True) as client,
        ash.Publisher("tcp://127.0.0.1:0") as publisher,
    ):
        info = {"address": publisher.address, "name": "engine"}
        client.post("/init_weight_transfer_engine", json={"init_info": info}).raise_for_status()
        for version in (1, 2):
            client.post("/pause", params={"mode": "keep"}).raise_for_status()
            with publisher.serving(ash.as_exported(model := models.model(kind, version)), version):
                update(client).raise_for_status()
            client.post("/resume").raise_for_status()
            assert publisher.subscribers == {"engine": version, "engine/1": version}
            for engine in "01":
                assert_server_has(client, model, **{"X-data-parallel-rank": engine})
        if kind == "experts":
            update_while_generating(client, publisher, model)


def update_while_generating(client, publisher, old):
    """Each reply is of one version alone, whether or not the engines manage to meet."""
    new, replies, is_over = models.model("experts", 3), [], threading.Event()

    def ask(engine):
        while not is_over.is_set():
            replies.append(complete(client, **{"X-data-parallel-rank": engine}))

    with ThreadPoolExecutor(2) as pool, publisher.serving(ash.as_exported(new), 3):
        asking = [pool.submit(ask, engine) for engine in "01"]
        time.sleep(0.5)
        reply = update(client)
        is_over.set()
    assert [each.result() for each in asking] == [None, None]
    assert reply.is_success or "none has changed" in reply.text
    best = [models.next_token(model).max().item() for model in (old, new)]
    for each in replies:
        (found,) = each.raise_for_status().json()["choices"][0]["logprobs"]["token_logprobs"]
        assert min(abs(found - wanted) for wanted in best) < 1e-3
    assert_server_has(client, new if reply.is_success else old)
