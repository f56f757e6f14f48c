"""The course that every Trainer is put through: train, evaluate, checkpoint, resume and save."""

from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, Trainer

from tests.frameworks.models import ADAM, BATCH, tokens
from tests.frameworks.ranks import (
    RANKS,
    assert_same,
    assert_same_weights,
    check_engine,
    is_sharded_run,
    sharded,
    unsharded,
)

STEPS, SAVED_STEP, MAX_NORM = 4, 2, 0.05
FIGURES = ("loss", "grad_norm", "eval_loss")


def _examples(seed, count):
    return [{"input_ids": row, "labels": row} for row in tokens(seed, count)]


def trainer_of(model, arguments):
    return Trainer(model, arguments, train_dataset=_examples(0, 32), eval_dataset=_examples(1, 8))


def _arguments(folder, fsdp_config):
    rows = BATCH // RANKS if is_sharded_run() else BATCH
    return {
        **({"fsdp": True, "fsdp_config": dict(fsdp_config)} if is_sharded_run() else {}),
        "output_dir": str(folder),
        "use_cpu": True,
        "bf16": False,
        "per_device_train_batch_size": rows,
        "per_device_eval_batch_size": rows,
        "learning_rate": ADAM["lr"],
        "adam_epsilon": ADAM["eps"],
        "max_grad_norm": MAX_NORM,
        "max_steps": STEPS,
        "logging_steps": 1,
        "save_steps": SAVED_STEP,
        "eval_strategy": "steps",
        "eval_steps": SAVED_STEP,
        "disable_tqdm": True,
        "report_to": "none",
    }


def _train(build, folder, fsdp_config, resume=None):
    trainer = build(_arguments(folder, fsdp_config))
    trainer.train(resume_from_checkpoint=resume)
    check_engine(trainer.model)
    if trainer.is_fsdp_enabled:
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    trainer.save_model(folder / "final")
    history = trainer.state.log_history
    return {name: [float(entry[name]) for entry in history if name in entry] for name in FIGURES}


def saved_weights(folder):
    is_adapter = (folder / "adapter_config.json").exists()
    kind = AutoPeftModelForCausalLM if is_adapter else AutoModelForCausalLM
    return kind.from_pretrained(folder).state_dict()


def check_training(build, folder, fsdp_config=(), tolerance=1e-4):
    """`build` makes a trainer from a dict of training arguments. Returns the sharded figures."""
    expected = unsharded(_train, build, folder / "plain", fsdp_config)
    assert [len(expected[name]) for name in FIGURES] == [STEPS, STEPS, STEPS // SAVED_STEP]
    assert min(expected["grad_norm"]) > MAX_NORM
    figures, _ = sharded(_train, build, folder / "sharded", fsdp_config)
    assert_same(figures, expected, tolerance)
    plain, ours = (saved_weights(folder / run / "final") for run in ("plain", "sharded"))
    assert_same_weights(ours, plain, tolerance)
    return figures


def check_trainer(build, folder, fsdp_config=(), tolerance=1e-4):
    """`check_training`, then a resume that gives the very same figures and weights."""
    figures = check_training(build, folder, fsdp_config, tolerance)
    checkpoint = str(folder / "sharded" / f"checkpoint-{SAVED_STEP}")
    resumed, _ = sharded(_train, build, folder / "resumed", fsdp_config, checkpoint)
    assert not (folder / "resumed" / f"checkpoint-{SAVED_STEP}").exists()
    assert resumed == figures
    assert_same(*(saved_weights(folder / run / "final") for run in ("resumed", "sharded")), 0)
