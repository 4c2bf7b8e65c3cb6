"""bf16 on every layout. One launch runs all."""

import json
import math

import pytest
import tiny
import torch
import transformers
from runs import assert_identical, launch, metrics, steps, weights
from troubles import start

pytestmark = pytest.mark.slow

SHARDED = {f"zero{stage}": {"zero_stage": stage} for stage in range(4)}
OFFLOADED = {f"offload{stage}": {"zero_stage": stage, "offload": True} for stage in (2, 3)}
SPLIT = {f"split{stage}": {"zero_stage": stage, "tensor_parallel_size": 2} for stage in (0, 2)}  # these must be last
LAYOUTS = SHARDED | OFFLOADED | SPLIT
RESUMED = ["zero0", "zero1", "zero3", "offload2", "split0"]
LIMIT = 0.01
PASSES = 16
RECORDED = {"troubles": {"recording_gradients": []}}
AS_TRAINED = {"troubles": {"without_masters": []}}
STOPPED = {"troubles": {"signalled": ["SIGTERM", "pause", 3]}, "may_stop": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, stage_settings):
    folder = tmp_path_factory.mktemp("bf16")
    dpo = stage_settings("dpo") | {"dtype": "bf16", "max_steps": 4, "lr_scheduler_type": "constant"}
    # Stored in fp32 with the numbers of bf16, so that rounding to the nearest would undo the whole update.
    model = transformers.AutoModelForCausalLM.from_pretrained(dpo["model_name_or_path"], dtype=torch.bfloat16)
    model.float().save_pretrained(folder / "start")
    transformers.AutoTokenizer.from_pretrained(dpo["model_name_or_path"]).save_pretrained(folder / "start")
    dpo |= {"model_name_or_path": str(folder / "start"), "learning_rate": 1e-5}
    same = {"data_path": [tiny.write_rows(folder / "same.jsonl", tiny.pairs(1) * 2 * PASSES)], "data_split": "1,0,0"}
    same = (
        dpo | same | RECORDED | {"stage": "sft", "eval_fraction": 0, "max_steps": 1, "per_device_train_batch_size": 1}
    )

    def named(name, settings):
        return settings | {"output_dir": str(folder / name)}

    start(**named("one_rank", same | {"max_grad_norm": 0}))
    start(**named("fp32", dpo | {"dtype": "fp32"}))
    jobs = []
    for name, layout in LAYOUTS.items():
        own = dpo | layout | AS_TRAINED | {"per_device_train_batch_size": 4 if name in SPLIT else 2}
        jobs.append(named(f"{name}-one_pass", same | layout | {"max_grad_norm": 0}))
        jobs.append(named(f"{name}-clipped", same | layout | {"max_grad_norm": LIMIT}))
        jobs.append(
            named(f"{name}-summed", same | layout | {"max_grad_norm": 0, "gradient_accumulation_steps": PASSES})
        )
        jobs.append(named(name, own))
        if name in RESUMED:
            jobs += [named(f"{name}-resumed", own | STOPPED), named(f"{name}-resumed", own | {"resume": True})]
    launch(folder, {"runs": jobs}, timeout=900)
    return folder


def norm(folder):
    """Of rank 0's part of the gradient that Adam was given."""
    return math.sqrt(json.loads((folder / "gradients0.json").read_text())[0])


@pytest.mark.parametrize("name", LAYOUTS)
def test_gradients_are_summed_in_fp32(name, folder):
    """Every pass has the same gradient. Summed in bf16, they come out some 0.1% off."""
    assert norm(folder / f"{name}-summed") == pytest.approx(norm(folder / f"{name}-one_pass"), rel=1e-5)


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_clipping_norm_is_the_true_one(name, folder):
    used = LIMIT * norm(folder / f"{name}-one_pass") / norm(folder / f"{name}-clipped")
    assert used == pytest.approx(norm(folder / "one_rank"), rel=0.01)


@pytest.mark.parametrize("name", LAYOUTS)
def test_policy_and_reference_agree_exactly_before_the_first_step(name, folder):
    before = metrics(folder / name)[0]
    first = steps(folder / name)[0]
    assert (before["eval_chosen_reward"], before["eval_margin"], before["eval_accuracy"]) == (0, 0, 0.5)
    assert (first["chosen_reward"], first["margin"], first["accuracy"]) == (0, 0, 0.5)


def update(folder):
    before = weights(folder.with_name("start"))
    return torch.cat([(tensor - before[name]).flatten() for name, tensor in sorted(weights(folder).items())])


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_small_update_reaches_the_forward_pass(name, folder):
    exact = update(folder / "fp32")
    assert float(update(folder / name) @ exact / (exact @ exact)) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_master_weights_are_saved(name, folder):
    ours, expected = (update(folder / each) for each in (f"{name}-one_pass", "one_rank"))
    assert (ours - expected).norm() < 0.3 * expected.norm()  # dithered weights would be off by several times the update


@pytest.mark.parametrize("name", RESUMED)
def test_a_resumed_run_rounds_as_an_unbroken_one(name, folder):
    assert (folder / f"{name}-resumed.stopped0").exists()
    assert_identical(folder / f"{name}-resumed", folder / name)
