"""Sharding, offload, tensor parallelism and resuming on two ranks, each held against one rank. One launch runs all."""

import json
import shutil

import pytest
import torch
import transformers
from runs import assert_equal_but_for_rounding, assert_identical, launch, metrics, steps, weights
from troubles import start

from training import PPOConfig

pytestmark = pytest.mark.slow

Z2, Z3 = ({"actor_zero_stage": stage, "critic_zero_stage": stage} for stage in (2, 3))
HYBRID, SPLIT = {"enable_hybrid_engine": True}, {"tensor_parallel_size": 2}
LORA = {"lora_dim": 2, "learning_rate": 1e-2, "only_optimize_lora": True}
FROZEN_AWAY = {"offload_reference_model": True, "offload_reward_model": True}
D3 = {"data_order": "d3", "d3_window": 3}
GRPO = {"advantage": "grpo", "samples_per_prompt": 2, "critic_learning_rate": PPOConfig.critic_learning_rate}
WATCHED, CRAMPED = {"watching_weights": []}, {"watching_weights": [], "no_room": []}

# A name, then the stage, the layout, what the run is, and how it is spread over the ranks.
AGAINST_ONE_RANK = {
    "zero2": ("ppo", "qwen2", {"enable_ema": True}, Z2),
    "zero3": ("ppo", "qwen2", {"enable_ema": True}, Z3 | {"troubles": WATCHED | {"recording_the_actor": []}}),
    "by_block": ("ppo", "qwen2", {"enable_ema": True}, Z3 | {"troubles": CRAMPED}),
    "unpinned_padded": ("ppo", "bloom", {}, Z3 | {"unpin_actor_parameters": True}),
    "offload2": ("ppo", "qwen2", {"enable_ema": True}, Z2 | FROZEN_AWAY | {"offload": True}),
    "offload3": ("ppo", "qwen2", {"enable_ema": True}, Z3 | FROZEN_AWAY | {"offload": True}),
    "lora3": ("train", "gpt2", LORA, {"zero_stage": 3, "gradient_checkpointing": True}),
    "grpo3": ("ppo", "qwen2", GRPO, Z3 | {"troubles": CRAMPED}),
    "dpo3": ("dpo", "qwen2", D3, {"zero_stage": 3, "data_output_path": "own-cache", "troubles": CRAMPED}),
    "d3_by_block": ("sft", "opt", D3 | {"d3_solver": "balanced"}, {"zero_stage": 3, "troubles": CRAMPED}),
    "split0": ("train", "qwen2", D3 | {"d3_solver": "balanced", "enable_ema": True}, SPLIT),
    "split2": (
        "train",
        "llama",
        {},
        SPLIT | {"zero_stage": 2, "gradient_checkpointing": True, "offload_reward_model": True},
    ),
}
# The Hybrid Engine's samples depend on the batch, so these are held against each other.
WITH_HYBRID_ENGINE = {
    "hybrid2": Z2,
    "hybrid3": Z3,
    "hybrid_by_block": Z3 | {"unpin_actor_parameters": True, "release_inference_cache": True},
}
# Each is stopped in the middle of its second pool.
RESUMED = {"zero2": 8, "zero3": 8, "offload3": 8, "lora3": 20, "split0": 20}
ON_OTHER_RANKS = {
    "plain": {},
    "zero1": {"actor_zero_stage": 1, "critic_zero_stage": 2},
    "zero3": Z3,
    "lora": {
        "actor_zero_stage": 3,
        "critic_zero_stage": 2,
        "actor_lora_dim": 2,
        "critic_lora_dim": 2,
        "only_optimize_lora": True,
    },
}


def stopping(at):
    return {"troubles": {"signalled": ["SIGTERM", "pause", at]}, "may_stop": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, stage_settings):
    folder, jobs, afterwards = tmp_path_factory.mktemp("two"), [], []

    def named(name, settings):
        return settings | {"output_dir": str(folder / name)}

    baselines = {}
    for name, (stage, layout, what, how) in AGAINST_ONE_RANK.items():
        if (first := baselines.setdefault(str((stage, layout, what)), name)) == name:
            start(**named(f"{name}-alone", stage_settings(stage, layout, with_text=True) | what))
        else:
            shutil.copytree(folder / f"{first}-alone", folder / f"{name}-alone")
        spread = stage_settings(stage, layout, 1 if "tensor_parallel_size" in how else 2, with_text=True) | what | how
        jobs.append(named(name, spread))
        if name in RESUMED:
            again = named(f"{name}-resumed", spread | {"troubles": {}})
            jobs += [again | stopping(RESUMED[name]), again | {"resume": True}]

    ppo = stage_settings("ppo", ranks=2)
    jobs += [named(name, ppo | HYBRID | how) for name, how in WITH_HYBRID_ENGINE.items()]
    jobs.append(named("hybrid_split", stage_settings("ppo") | HYBRID | SPLIT))
    start(**named("hybrid_split-alone", stage_settings("ppo") | HYBRID))

    decaying = {"enable_ema": True, "actor_weight_decay": 1.0}
    for name, how in ON_OTHER_RANKS.items():
        # The flags stay as they were, so two ranks take 2 rows each from the 4 that one rank had.
        alone, both = (stage_settings("ppo", ranks=ranks) | how | decaying for ranks in (1, 2))
        start(**named(f"{name}-unbroken", alone))
        start(**named(f"{name}-grown", alone) | stopping(8))
        jobs += [named(f"{name}-grown", alone | {"resume": True}), named(f"{name}-shrunk", both) | stopping(8)]
        afterwards.append(named(f"{name}-shrunk", both | {"resume": True}))
    early = stage_settings("ppo") | Z3 | decaying
    start(**named("early", early) | stopping(2))
    jobs.append(named("early", early | {"resume": True}))
    pipeline = stage_settings("train") | {"zero_stage": 2}
    start(**named("pipeline-unbroken", pipeline))
    for name in ("pipeline-grown", "pipeline-halved"):
        start(**named(name, pipeline) | stopping(3))
    jobs.append(named("pipeline-grown", pipeline | {"resume": True}))
    jobs.append(named("pipeline-halved", stage_settings("train", ranks=2) | {"zero_stage": 2, "resume": True}))

    one_update = ppo | {"ppo_epochs": 1, "generation_batches": 1, "max_steps": 1}
    for model, how in (("actor", Z2), ("critic", Z3)):
        troubles = {"not_finite": [model, "loss", [1]]}
        jobs.append(named(f"{model}-infinite", one_update | how | {"troubles": troubles}))
    jobs.append(named("repeats", ppo | {"troubles": {"not_finite": ["critic", "loss", [2, 3, 4]]}, "may_stop": True}))
    full = named("full", stage_settings("sft", ranks=2) | {"zero_stage": 2, "save_steps": 1})
    jobs += [full | {"troubles": {"disk_fills": ["pause", 3]}, "may_stop": True}, full | {"resume": True}]
    jobs.append(named("full-unbroken", full))
    (folder / "rewards.py").write_text(
        "import os\ndef f(prompts):\n    return [1 / (1 - int(os.environ['RANK']))] * len(prompts)"
    )
    jobs.append(named("unscored", ppo | {"reward_function": f"{folder}/rewards.py:f", "may_stop": True}))
    jobs.append(named("unsplittable", stage_settings("sft", "gpt2") | SPLIT | {"may_stop": True}))

    jobs.sort(key=lambda job: "tensor_parallel_size" in job)  # once split, a process stays so
    jobs.append(named("whole_again", ppo | {"may_stop": True}))

    launch(folder, {"runs": jobs}, timeout=1500)
    for settings in afterwards:
        start(**settings)
    return folder


def stopped(folder, name):
    first, second = ((folder / f"{name}.stopped{rank}").read_text() for rank in (0, 1))
    assert first == second
    return first


@pytest.mark.parametrize("name", [*AGAINST_ONE_RANK, "hybrid_split"])
def test_two_ranks_give_what_one_gives(name, folder):
    assert_equal_but_for_rounding(folder / name, folder / f"{name}-alone")


def test_the_runs_have_uneven_answers_and_a_pool_of_one_row(folder):
    lines = steps(folder / "by_block")
    assert [line["answers"] for line in lines] == [8, 8, 1]
    assert any(0 < line["eos_rate"] < 1 for line in lines)


def test_zero3_loads_every_model_sharded_and_gathers_by_block_only_without_room(folder):
    whole, by_block = (json.loads((folder / f"{name}.weights.json").read_text()) for name in ("zero3", "by_block"))
    assert whole["loaded"] == pytest.approx([0.5] * 4, abs=0.01)
    assert [line["step"] for line in metrics(folder / "zero3") if "eval_reward" in line] == [0, 2, 3]
    assert whole["gathers"] == 4 * 3 + 3 * 3  # four models for each of three pools, and three for each evaluation
    assert by_block["gathers"] > 5 * whole["gathers"]
    assert_identical(folder / "by_block", folder / "zero3")


@pytest.mark.parametrize("name", WITH_HYBRID_ENGINE)
def test_the_hybrid_engine_samples_on_policy_at_every_zero_stage(name, folder):
    first, second, _ = steps(folder / name)
    assert first["kl"] == pytest.approx(0, abs=1e-5)
    assert abs(second["kl"]) > 1e-3
    assert 0 < first["eos_rate"] < 1
    assert_equal_but_for_rounding(folder / name, folder / "hybrid2")


def test_the_average_under_zero3_equals_its_closed_form(folder):
    first, *later = torch.load(folder / "zero3.history")
    saved, decay = weights(folder / "zero3/actor_ema"), 0.992
    assert len(later) == 10
    for name, value in saved.items():
        expected = decay ** len(later) * first[name].double()
        expected += sum((1 - decay) * decay**age * each[name].double() for age, each in enumerate(reversed(later)))
        torch.testing.assert_close(value.double(), expected, atol=1e-6, rtol=0)
    assert max((saved[name] - first[name]).abs().max() for name in saved) > 1e-4


def test_a_model_saved_under_zero3_has_full_shapes_and_stays_tied(folder, tmp_path):
    moved = shutil.copytree(folder / "zero3/actor", tmp_path / "moved")
    ours, alone = (
        transformers.AutoModelForCausalLM.from_pretrained(each) for each in (moved, folder / "zero3-alone/actor")
    )
    assert ours.lm_head.weight is ours.get_input_embeddings().weight
    ids = torch.arange(20)[None]
    torch.testing.assert_close(ours(ids).logits, alone(ids).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", RESUMED)
def test_a_signal_to_one_rank_stops_both_and_they_resume_exactly(name, folder):
    assert "checkpoints/step-000001-update-1" in stopped(folder, f"{name}-resumed")
    assert_identical(folder / f"{name}-resumed", folder / name)


@pytest.mark.parametrize("change", ["grown", "shrunk"])
@pytest.mark.parametrize("name", ON_OTHER_RANKS)
def test_a_run_resumes_on_another_number_of_ranks(name, change, folder):
    assert "step-000001-update-1" in (folder / f"{name}-{change}.stopped0").read_text()
    assert_equal_but_for_rounding(folder / f"{name}-{change}", folder / f"{name}-unbroken")
    assert not list((folder / f"{name}-{change}").glob("checkpoints"))


def test_a_run_stopped_before_its_first_update_resumes_on_other_ranks_too(folder):
    assert "step-000000-update-0" in (folder / "early.stopped0").read_text()
    assert_equal_but_for_rounding(folder / "early", folder / "zero3-unbroken")


@pytest.mark.parametrize("name", ["grown", "halved"])
def test_the_pipelines_later_stages_keep_the_global_batch_too(name, folder):
    assert_equal_but_for_rounding(folder / f"pipeline-{name}", folder / "pipeline-unbroken")


@pytest.mark.parametrize("model", ["actor", "critic"])
def test_an_infinite_loss_on_one_rank_makes_both_models_skip_the_step(model, folder, stage_settings):
    (line,) = steps(folder / f"{model}-infinite")
    assert (line["skipped"], line["loss" if model == "actor" else "value_loss"]) == (1, None)
    for name in ("actor", "critic"):
        expected = weights(stage_settings("ppo")[f"{name}_model_name_or_path"])
        torch.testing.assert_close(weights(folder / f"{model}-infinite" / name), expected, atol=0, rtol=0)


def test_repeats_stop_both_ranks_and_name_the_model(folder):
    assert "The critic's loss is inf, 3 steps in a row" in stopped(folder, "repeats")


def test_a_full_disk_on_one_rank_stops_both_and_leaves_the_last_checkpoint(folder):
    assert "--resume goes on from step-000001" in stopped(folder, "full")
    assert_identical(folder / "full", folder / "full-unbroken")


def test_a_reward_function_that_fails_on_one_rank_stops_both_after_a_checkpoint(folder):
    assert "The reward function f raised ZeroDivisionError" in stopped(folder, "unscored")
    assert (folder / "unscored/checkpoints/step-000000").is_dir()


def test_a_layout_that_autotp_cannot_split_is_refused(folder):
    assert "no plan for gpt2 models" in stopped(folder, "unsplittable")


def test_another_tensor_parallel_size_in_the_same_process_is_refused(folder):
    assert "Start a new process for size 1" in stopped(folder, "whole_again")


def test_two_replicas_that_are_each_split_resume_from_one(stage_settings, tmp_path):
    settings = stage_settings("ppo") | {"enable_ema": True, "actor_zero_stage": 1, "max_steps": 2}
    start(**settings, output_dir="alone")
    settings |= SPLIT | {"output_dir": "run"}
    launch(tmp_path, {"runs": [settings | stopping(3)]})
    launch(tmp_path, {"runs": [settings | {"resume": True}]}, ranks=4)
    assert_equal_but_for_rounding("run", "alone")
