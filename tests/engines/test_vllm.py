"""Real vLLM takes its weights from a trainer."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import anyshard as ash
from anyshard.integrations.engines.releases import release_of
from tests.engines import models, serving
from tests.engines.models import assert_serves, served
from tests.engines.serving import connect, update
from tests.support.jobs import Job

TINY = {"dtype": "float32", "skip_tokenizer_init": True, "max_logprobs": -1}
kept = {}


@contextmanager
def engine_of(kind, folder, **options):
    models.model(kind, 0).save_pretrained(folder)
    with serving.engine(folder, **TINY, **options) as engine:
        yield engine


def train_and_publish(rank, kind, address, wait_for):
    """Returns the log-probabilities of the published model."""
    if not kept:
        kept["model"] = model = models.sharded(models.model(kind, 1))
        kept["optimizer"] = torch.optim.SGD(model.parameters(), lr=0.05)
        kept["publisher"] = ash.Publisher(address)
    model, tokens = kept["model"], torch.tensor([models.PROMPT[rank::2]])
    model(tokens, labels=tokens).loss.backward()
    kept["optimizer"].step()
    model.zero_grad()
    kept["publisher"].publish(model, wait_for=wait_for)
    return models.next_token(model).tolist()


def parameters(llm):
    return llm.collective_rpc("parameters")


def version(llm):
    return llm.get_weight_version()


def failure(llm, function, *args, **kwargs):
    with pytest.raises(ash.AnyshardError) as caught:
        function(llm, *args, **kwargs)
    return str(caught.value)


@pytest.mark.parametrize(
    "kind, options",
    [
        ("llama", {}),
        ("llama", {"tensor_parallel_size": 2}),
        ("tied qwen", {"tensor_parallel_size": 2, "env": {"STAND_IN_PACKS": "1"}}),
        ("tied qwen", {"pipeline_parallel_size": 2}),
    ],
    ids=["one worker", "tensor parallel", "tensor parallel, repacked", "pipeline parallel"],
)
def test_vllm_follows_a_sharded_trainer(kind, options, tmp_path, address):
    whole = sum(each.nbytes for each in models.model(kind, 0).parameters())
    with engine_of(kind, tmp_path, **options) as engine, Job(2) as trainer:
        assert_serves(engine, models.model(kind, 0))
        places = engine(parameters)
        engine(connect, address)
        assert "did not answer" in engine(failure, update, timeout=0.1)
        for step, info in enumerate([{}, {"verify": True}, {"delta": True}, {"stage": True}]):
            assert engine(served)[1] > 0  # the prefix cache is in use
            trainer.start(train_and_publish, kind, address, 1)
            received = engine(update, **info)
            wanted = torch.tensor(trainer.finish()[0])
            torch.testing.assert_close(torch.tensor(engine(served)[0]), wanted, rtol=0, atol=1e-3)
            assert engine(version) == str(step)
            assert all(0.95 < each * len(received) / whole < 1.09 for each in received)
        assert engine(parameters) == places  # where captured graphs would look for them


@pytest.fixture(scope="module")
def packing(tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("llama"), {"STAND_IN_PACKS": "1"}
    with engine_of("llama", folder, env=env) as engine:
        yield engine


@pytest.fixture
def publisher():
    with ash.Publisher("tcp://127.0.0.1:0") as made:
        yield made


def follow(engine, publisher, seed, **info):
    engine(connect, publisher.address, **info)
    publisher.publish(model := models.model("llama", seed))
    engine(update)
    assert_serves(engine, model)
    return model


def test_the_stand_in_really_packs(packing):
    assert packing(parameters)[0]["model.layers.0.mlp.down_proj.weight"][1] == 0


def test_deltas_names_and_pulling_again(packing, publisher):
    model = follow(packing, publisher, 1, name="actor")
    assert publisher.subscribers == {"actor": 0}
    assert "nothing new" in packing(failure, update, timeout=0.1)
    packing(update, again=True, delta=True)
    model.model.layers[1].mlp.up_proj.weight.data[3] += 1
    publisher.publish(model)
    assert packing(update, delta=True)[0] < 2000
    assert_serves(packing, model)


def stage(llm):
    llm.start_weight_update()
    llm.update_weights({"update_info": {"stage": True}})


def finish(llm):
    llm.finish_weight_update()


def test_the_old_version_is_served_while_the_new_one_is_staged(packing, publisher):
    old, new = follow(packing, publisher, 2), models.model("llama", 3)
    packing(stage)
    assert_serves(packing, old)
    publisher.publish(new, wait_for=1)
    assert_serves(packing, old)
    packing(finish)
    assert_serves(packing, new)


def test_stagings_that_fail_or_are_disturbed(packing, publisher):
    old = follow(packing, publisher, 13)
    assert "nothing new" in packing(failure, update, stage=True, timeout=0.1)
    packing(stage)
    packing(connect, publisher.address)
    assert "was dropped" in packing(failure, finish)
    packing(update)
    assert_serves(packing, old)
    publisher.publish(new := models.model("llama", 14).double())  # which has to be learned anew
    packing(update, stage=True)
    assert_serves(packing, new.float())


def test_a_publication_that_does_not_fit_changes_nothing(packing, publisher):
    old, state = follow(packing, publisher, 4), models.model("llama", 5).state_dict()
    query, scale = "model.layers.0.self_attn.q_proj.weight", "model.layers.0.self_attn.k_scale"
    for changed, text in [
        (state | {"value_head.weight": torch.ones(3)}, "no module or parameter named 'value_head'"),
        (state | {"model.norm.weight": torch.ones(3)}, "at 'model.norm.weight', it raised"),
        (state | {query: state[query].repeat(2, 1)}, "only a part of"),
        (state | {scale: torch.ones(())}, "scale of the kv cache"),
        ({key: value for key, value in state.items() if key != query}, "0.self_attn.qkv_proj"),
    ]:
        publisher.publish(changed)
        assert text in packing(failure, update)
        assert_serves(packing, old)
    packing(connect, publisher.address, partial=True)
    assert "all of that layer, or none" in packing(failure, update)
    part = {key: value for key, value in state.items() if ".1.mlp." in key}
    publisher.publish(part)
    packing(update)
    old.load_state_dict(part, strict=False)
    assert_serves(packing, old)


def test_rules_and_whole_tensors(packing, publisher):
    model = models.model("llama", 6)
    rules = [ash.rules.Rename("policy.*", "*").to_data(), ash.rules.Ignore("critic").to_data()]
    for whole in (True, False):
        model.model.norm.weight.data *= 1.5
        publisher.publish({"policy": model, "critic": torch.ones(2)})
        packing(connect, publisher.address, rules=rules, whole=whole)
        packing(update)
        assert_serves(packing, model)
    packing(connect, publisher.address, whole=True, partial=True)
    publisher.publish({k: t for k, t in model.state_dict().items() if "q_proj" not in k})
    assert "doesn't fill" in packing(failure, update)
    assert "partly updated" in packing(failure, served)


def test_bad_requests(packing, publisher):
    assert "unknown field `adress`" in packing(failure, connect, publisher.address, adress=1)
    model = follow(packing, publisher, 7)
    assert "Expected `bool`" in packing(failure, update, delta="yes")
    assert_serves(packing, model)


def update_and_break(llm):
    from anyshard.sync.joint_job import JointJob

    with mock.patch.object(JointJob, "carry", side_effect=ash.PeerError("the link broke")):
        update(llm)


def test_an_engine_with_mixed_weights_takes_no_requests(packing, publisher):
    follow(packing, publisher, 8, partial=True)
    publisher.publish(model := models.model("llama", 9))
    assert "may be partly written" in packing(failure, update_and_break)
    assert "the link broke" in packing(failure, served)
    publisher.publish({"model.norm.weight": model.model.norm.weight})
    assert "a failed update has written" in packing(failure, update)
    publisher.publish(model)
    packing(update)
    assert_serves(packing, model)


def update_with_a_nosy_loader(llm, **info):
    model = llm.llm_engine.model_executor.driver_worker.get_model()
    load = model.load_weights
    with mock.patch.object(
        model, "load_weights", lambda pairs: load((k, t) for k, t in pairs if t.isfinite().all())
    ):
        update(llm, **info)


def test_a_loader_that_looks_at_values(packing, publisher):
    packing(connect, publisher.address)
    state = models.model("llama", 10).state_dict()
    publisher.publish({key: value for key, value in state.items() if "k_proj" not in key})
    assert "doesn't fill" in packing(failure, update_with_a_nosy_loader)
    assert "partly updated" in packing(failure, served)
    publisher.publish(state)
    packing(update_with_a_nosy_loader)
    assert_serves(packing, models.model("llama", 10))


def count_across_an_update(llm):
    """Returns a request's tokens, and the log-probability of the last."""
    from vllm import SamplingParams

    asked = SamplingParams(max_tokens=8, temperature=0, logprobs=0, ignore_eos=True)
    llm.llm_engine.add_request("running", {"prompt_token_ids": models.PROMPT}, asked)
    for _ in range(3):
        llm.llm_engine.step()
    update(llm)
    while llm.llm_engine.has_unfinished_requests():
        results = llm.llm_engine.step()
    (output,) = results[0].outputs
    return output.token_ids, output.logprobs[-1][output.token_ids[-1]].logprob


def test_a_running_request_goes_on_with_the_new_weights_alone(packing, publisher):
    follow(packing, publisher, 11)
    publisher.publish(model := models.model("llama", 12))
    (*tokens, last), logprob = packing(count_across_an_update)
    wanted = models.next_token(model, models.PROMPT + tokens)[last]
    assert len(tokens) == 7 and logprob == pytest.approx(wanted.item(), abs=1e-3)


def test_whole_tensors_that_are_too_large_are_refused(packing, publisher):
    state, query = models.model("llama", 15).state_dict(), "model.layers.0.self_attn.q_proj.weight"
    packing(connect, publisher.address, whole=True)
    publisher.publish(state | {query: state[query].repeat(2, 1)})
    assert "only a part of" in packing(failure, update)
    assert "partly updated" in packing(failure, served)
    publisher.publish({f"base_model.model.{key}": value for key, value in state.items()})
    assert "merge=True" in packing(failure, update)
    follow(packing, publisher, 15, whole=True)


def sleep(llm):
    llm.sleep(level=2)


def wake_up(llm):
    llm.wake_up()


def test_an_engine_that_sleeps(tmp_path, publisher):
    with engine_of("tied qwen", tmp_path, enable_sleep_mode=True) as engine:
        engine(connect, publisher.address)
        publisher.publish(model := models.model("tied qwen", 1))
        for info in ({}, {"again": True, "delta": True}, {"again": True, "delta": True}):
            engine(sleep)
            assert "asleep" in engine(failure, update, **info)
            engine(wake_up)
            engine(update, **info)
            assert_serves(engine, model)
        state = {key: value.clone() for key, value in model.state_dict().items()}
        for whole in (False, True):
            engine(connect, publisher.address, whole=whole)
            publisher.publish(state)
            engine(update)
            publisher.publish(state | {"lm_head.weight": state["lm_head.weight"] + 1})
            assert "one tied tensor in the target" in engine(failure, update)
            assert_serves(engine, model)


def connect_as_release(llm, release, address):
    with mock.patch("importlib.metadata.version", return_value=release):
        connect(llm, address)


def connect_with_a_cached_copy(llm, address):
    norm = llm.llm_engine.model_executor.driver_worker.get_model().model.norm
    with mock.patch.object(norm, "_wp_fp32", None, create=True):
        connect(llm, address)


def test_what_cannot_be_updated_is_refused_on_connecting(packing, publisher):
    model = follow(packing, publisher, 18)
    for release in ("0.31.1", "0.37.0rc1", "1.0"):
        assert "0.32 to 0.36" in packing(failure, connect_as_release, release, publisher.address)
    assert "'model.norm'" in packing(failure, connect_with_a_cached_copy, publisher.address)
    assert_serves(packing, model)


def update_with_a_derived_weight(llm, address):
    """Returns what a module has made of its weight, at the address that it had."""
    norm = llm.llm_engine.model_executor.driver_worker.get_model().model.norm
    first = norm.doubled = norm.weight.detach() * 2

    def derive():
        norm.doubled = norm.weight.detach() * 2

    with mock.patch.object(norm, "process_weights_after_loading", derive, create=True):
        connect(llm, address)
        update(llm)
    return first.tolist()


@pytest.mark.skipif(release_of("vllm") < (0, 34), reason="only attention layers had such a hook")
def test_derived_weights_are_refreshed_in_place(packing, publisher):
    publisher.publish(model := models.model("llama", 19))
    found = packing(update_with_a_derived_weight, publisher.address)
    assert found == (model.model.norm.weight * 2).tolist()


def wrappers(llm):
    core = llm.llm_engine.engine_core.engine_core
    return {"collective_rpc", "step"} & vars(core).keys(), hasattr(type(core).step, "__wrapped__")


def test_an_engine_with_another_backend_has_no_wrappers(packing, tmp_path):
    assert packing(wrappers) == ({"collective_rpc", "step"}, False)
    with engine_of("llama", tmp_path, weight_transfer_config=None) as other:
        assert other(wrappers) == (set(), False)


def errors_of_the_workers(llm):
    """Updates each worker by itself, as vLLM's external launcher does."""
    return llm.collective_rpc("error_of_an_update")


@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_a_fault_in_whole_tensors_is_raised_by_every_worker(split, tmp_path, publisher):
    state, up = models.model("llama", 16).state_dict(), "model.layers.1.mlp.up_proj.weight"
    with engine_of("llama", tmp_path, **{split: 2}) as engine:
        follow(engine, publisher, 17, whole=True)
        for changed in [
            {key: value for key, value in state.items() if key != up},
            state | {up: state[up][:300]},
            state | {up: state[up].repeat(2, 1)},
        ]:
            publisher.publish(changed)
            assert all(engine(errors_of_the_workers))
        publisher.publish(state)
        engine(update)
        assert_serves(engine, models.model("llama", 16))
