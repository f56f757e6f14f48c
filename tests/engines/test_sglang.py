"""Real SGLang takes its weights from a trainer."""

import os
import signal
import time
from functools import partial
from unittest import mock

import pytest
import torch

import anyshard as ash
from anyshard.sync.pull_runner import PullRunner
from tests.engines import models, programs, serving, sglang_serving
from tests.engines.sglang_serving import commit, connect, served, update
from tests.engines.test_vllm import TINY, failure, kept, train_and_publish
from tests.support.jobs import Job

KIND = "even llama"  # on CPUs, SGLang pads heads that its workers can't share
assert_serves = partial(models.assert_serves, served=served)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    models.model(KIND, 0).save_pretrained(made := tmp_path_factory.mktemp("llama"))
    return made


@pytest.fixture(scope="module")
def engine(folder):
    with sglang_serving.engine(folder, lingers=True, tp_size=2) as made:
        yield made


@pytest.fixture
def publisher():
    with ash.Publisher("tcp://127.0.0.1:0") as made:
        yield made


def follow(engine, publisher, seed, **info):
    engine(connect, publisher.address, **info)
    with publisher.serving(model := models.model(KIND, seed)):
        engine(update)
    assert_serves(engine, model)
    return model


def bytes_sent(rank):
    return kept["publisher"].bytes_sent


def test_two_workers_follow_a_sharded_trainer(engine, address):
    assert_serves(engine, first := models.model(KIND, 0))
    shares = sum(each.nbytes for each in first.parameters())
    engine(connect, address)
    assert "did not answer" in engine(failure, update, timeout=0.1)
    with Job(2) as trainer:
        for step, info in enumerate([{}, {"verify": True}, {"delta": True}, {"stage": True}]):
            assert engine(served)[1] > 0  # the prefix cache is in use
            trainer.start(train_and_publish, KIND, address, 1)
            engine(update, **info)
            assert engine(commit) == f"the weights are version {step}"
            wanted = torch.tensor(trainer.finish()[0])
            torch.testing.assert_close(torch.tensor(engine(served)[0]), wanted, rtol=0, atol=1e-3)
            assert sum(trainer.run(bytes_sent)) <= 1.05 * shares * (step + 1)


def generate_and_update(engine, tokens):
    """It ends at a stop token, which the scheduler can't foresee as it does a length."""
    sampling = {"max_new_tokens": 3, "temperature": 0}
    reply = engine.generate(input_ids=models.PROMPT, sampling_params=sampling)
    sampling = {"temperature": 0, "stop_token_ids": [reply["output_ids"][tokens - 1]]}
    engine.generate(input_ids=models.PROMPT, sampling_params=sampling)
    update(engine)


def test_an_update_right_after_a_reply_under_the_overlapping_scheduler(folder, publisher):
    """That is SGLang's default, which may still have a step in flight for a finished request."""
    with sglang_serving.engine(folder, lingers=True, disable_overlap_schedule=False) as engine:
        engine(connect, publisher.address)
        for tokens in (1, 2, 3):
            with publisher.serving(model := models.model(KIND, tokens)):
                engine(generate_and_update, tokens)
            assert_serves(engine, model)


def update_amid_a_request(engine, mode):
    from sglang.srt.managers.io_struct import ContinueGenerationReqInput, PauseGenerationReqInput

    manager, run = engine.tokenizer_manager, engine.loop.run_until_complete
    sampling = {"max_new_tokens": 20, "ignore_eos": True}
    replies = engine.generate(input_ids=models.PROMPT, sampling_params=sampling, stream=True)
    next(replies)
    run(manager.pause_generation(PauseGenerationReqInput(mode=mode)))
    try:
        return update(engine)
    finally:
        run(manager.continue_generation(ContinueGenerationReqInput(torch_empty_cache=False)))
        assert list(replies)[-1]["meta_info"]["completion_tokens"] == 20


def test_a_paused_request_must_have_been_retracted(engine, publisher):
    old = follow(engine, publisher, 1)
    with publisher.serving(new := models.model(KIND, 2)):
        assert "hold results of the old" in engine(failure, update_amid_a_request, "in_place")
        assert_serves(engine, old)
        engine(update_amid_a_request, "retract")
    assert_serves(engine, new)


def test_the_old_version_is_served_while_the_new_one_is_staged(engine, publisher):
    old = follow(engine, publisher, 1)
    engine(update, stage=True)
    publisher.publish(new := models.model(KIND, 2), wait_for=1)
    assert_serves(engine, old)
    engine(commit)
    assert_serves(engine, new)


def test_what_does_not_fit_changes_nothing(engine, publisher):
    old, state = follow(engine, publisher, 3), models.model(KIND, 4).state_dict()
    query = "model.layers.0.self_attn.q_proj.weight"
    for changed, text in [
        (state | {query: state[query].repeat(2, 1)}, "only a part of"),
        ({key: value for key, value in state.items() if key != query}, "0.self_attn.qkv_proj"),
        (models.with_lora(models.model(KIND, 4)), "merge=True"),
    ]:
        publisher.publish(changed)
        assert text in engine(failure, update)
        assert_serves(engine, old)
    assert "unknown field `adress`" in engine(failure, connect, publisher.address, adress=1)
    publisher.publish(adapted := models.with_lora(models.model(KIND, 4)), merge=True)
    engine(update)
    assert_serves(engine, adapted)


def test_whole_tensors_rules_and_parts(engine, publisher):
    model = follow(engine, publisher, 5, whole=True)
    publisher.publish({k: t for k, t in model.state_dict().items() if "q_proj" not in k})
    assert "doesn't fill" in engine(failure, update)
    assert "partly updated" in engine(failure, served)
    follow(engine, publisher, 5)
    part = {k: t for k, t in models.model(KIND, 6).state_dict().items() if ".1.mlp." in k}
    engine(connect, publisher.address, partial=True, rules=[{"ignore": "critic"}])
    publisher.publish(part | {"critic": torch.ones(2)})
    engine(update)
    model.load_state_dict(part, strict=False)
    assert_serves(engine, model)


def publish_and_die(rank, address):
    model = models.sharded(models.model(KIND, 7))
    if rank == 1:
        mock.patch.object(
            PullRunner, "carry", lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        ).start()
    with pytest.raises(ash.PeerError):
        ash.Publisher(address).publish(model, wait_for=1)


def test_a_killed_trainer_leaves_no_mixed_weights_in_use(engine, publisher, address):
    engine(connect, address)
    with Job(2) as trainer:
        trainer.start(publish_and_die, address)
        engine.start(failure, update)
        trainer.finish(ranks=[1], may_die=True)
        start = time.monotonic()
        assert "may be partly written" in engine.finish() and time.monotonic() - start < 10
    assert "partly updated" in engine(failure, served)
    follow(engine, publisher, 8)


def test_one_publisher_serves_sglang_and_vllm(engine, folder, publisher):
    with serving.engine(folder, **TINY) as other:
        engine(connect, publisher.address, name="sglang")
        other(serving.connect, publisher.address, name="vllm")
        engine.start(update)
        other.start(serving.update)
        publisher.publish(model := models.model(KIND, 9), 4, wait_for=2)
        engine.finish(), other.finish()
        assert publisher.subscribers == {"sglang": 4, "vllm": 4}
        assert_serves(engine, model)
        models.assert_serves(other, model)


def test_the_route_of_a_server_with_a_tied_model(tmp_path, publisher):
    models.model("tied qwen", 0).save_pretrained(tmp_path)
    options = sglang_serving.OPTIONS | {"model_path": tmp_path, "port": programs.free_port()}
    options["admin_api_key"] = "test"
    words = ["-m", "sglang.launch_server", *programs.flags(options)]
    with programs.listening(options["port"], *words) as server:
        server.headers["Authorization"] = "Bearer test"
        payload = {"init_info": {"address": publisher.address}, "update_info": {}}
        with publisher.serving(model := models.model("tied qwen", 1), 12):
            reply = server.post(
                "/plugin_weight_update", json={"handler": "anyshard", "payload": payload}
            )
        assert reply.raise_for_status().json()["message"] == "the weights are version 12"
        asked = {"input_ids": models.PROMPT, "return_logprob": True}
        asked["sampling_params"] = {"max_new_tokens": 1, "temperature": 0}
        found = server.post("/generate", json=asked).raise_for_status().json()["meta_info"]
        (logprob, token, _), best = (
            found["output_token_logprobs"][0],
            models.next_token(model).max(0),
        )
        assert (logprob, token) == (pytest.approx(best.values.item(), abs=1e-3), best.indices)
