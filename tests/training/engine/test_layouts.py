"""Pipeline and sequence parallelism on two and on four ranks, each held against one rank."""

import json
import re
import shutil
from pathlib import Path

import architectures
import pytest
import tiny
import torch
import transformers
from runs import assert_equal_but_for_rounding, assert_identical, launch, steps
from troubles import start

pytestmark = pytest.mark.slow

PIPELINE, SEQUENCE = "pipeline_parallel_size", "sequence_parallel_size"
LORA = {"lora_dim": 2, "learning_rate": 1e-2, "only_optimize_lora": True}
CHECKPOINTED = {"gradient_checkpointing": True}
NORMS = {"troubles": {"recording_norms": []}}
STOPPED = {"troubles": {"signalled": ["SIGTERM", "pause", 3]}, "may_stop": True}
# Models beyond those of `tiny`: a family, and what differs in its config.
MODELS = {
    "tied": ("qwen3", {"num_hidden_layers": 4, "layer_types": ["full_attention"] * 4}),
    "odd_heads": ("llama", {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 36, "head_dim": 6}),
    "experts": ("qwen3_moe", {"router_aux_loss_coef": 1.0}),
    "sinks": ("gpt_oss", {}),
    "dense_first": ("deepseek_v3", {}),
    "towers": ("gemma3", {}),
    "mixers": ("qwen3_5_text", {}),
    "shared_keys": ("gemma4_text", {}),
}
# By ranks and name: the stage, the model, what the run is, and its layout.
CASES = {
    (2, "pipeline-sft"): ("sft", "tied", {}, {PIPELINE: 2}),
    (2, "pipeline-reward"): ("reward", "tied", {}, {PIPELINE: 2, "zero_stage": 1}),
    (2, "pipeline-dpo"): ("dpo", "tied", {}, {PIPELINE: 2, "zero_stage": 1, "offload": True} | CHECKPOINTED),
    (2, "pipeline-kto"): ("kto", "gpt2", {}, {PIPELINE: 2}),
    (2, "pipeline-lora"): ("reward", "opt", LORA | {"data_order": "d3"}, {PIPELINE: 2, "zero_stage": 1}),
    (2, "pipeline-target"): ("sft", "qwen2", LORA | {"d3_target": "target"}, {PIPELINE: 2}),
    (2, "pipeline-padded"): ("sft", "bloom", {}, {PIPELINE: 2}),
    **{
        (2, f"pipeline-{name}"): ("sft", name, {}, {PIPELINE: 2})
        for name in ("experts", "dense_first", "towers", "mixers")
    },
    (2, "sequence-sft"): ("sft", "tied", {}, {SEQUENCE: 2}),
    (2, "sequence-reward"): ("reward", "tied", {}, {SEQUENCE: 2, "zero_stage": 2}),
    (2, "sequence-dpo"): ("dpo", "tied", {}, {SEQUENCE: 2, "zero_stage": 3} | CHECKPOINTED),
    (2, "sequence-kto"): ("kto", "gpt2", {}, {SEQUENCE: 2, "zero_stage": 1}),
    (2, "sequence-lora"): ("reward", "opt", LORA | {"data_order": "d3"}, {SEQUENCE: 2, "zero_stage": 3}),
    (2, "sequence-target"): ("sft", "qwen2", LORA | {"d3_target": "target"}, {SEQUENCE: 2}),
    **{
        (2, f"sequence-{name}"): ("sft", name, {}, {SEQUENCE: 2})
        for name in ("experts", "sinks", "odd_heads", "shared_keys")
    },
    (4, "pipeline4-sft"): ("sft", "tied", {}, {PIPELINE: 4}),
    (4, "pipelines-sft"): ("sft", "tied", {}, {PIPELINE: 2, "zero_stage": 1}),
    (4, "pipelines-reward"): ("reward", "tied", {}, {PIPELINE: 2}),
    (4, "pipelines-dpo"): ("dpo", "tied", {}, {PIPELINE: 2, "zero_stage": 1}),
    (4, "sequence4-sft"): ("sft", "tied", {}, {SEQUENCE: 4, "zero_stage": 1}),
    (4, "sequences-reward"): ("reward", "tied", {}, {SEQUENCE: 2, "zero_stage": 3}),
    (4, "sequences-dpo"): ("dpo", "tied", {}, {SEQUENCE: 2, "zero_stage": 2}),
}
RESUMED = ["pipeline-sft", "pipeline-lora", "sequence-dpo", "pipelines-sft", "sequences-reward"]
SPILLED = ["pipeline-sft", "pipeline-lora", "pipeline-experts", "sequence-dpo"]
IN_BF16 = {
    f"{flag[:8]}{stage}-bf16": {flag: 2, "zero_stage": stage} for flag in (PIPELINE, SEQUENCE) for stage in (0, 1)
}
REFUSED = {
    "too_many": ("llama", {PIPELINE: 4}, "exceeds the 2 blocks"),
    "uneven": ("llama", {SEQUENCE: 3}, "must divide the number of ranks, which is 4"),
    "shared_keys": ("shared_keys", {PIPELINE: 2}, "its blocks read more than the hidden states"),
    "idle_stage": ("llama", {PIPELINE: 2, "lora_module_name": "layers.1."} | LORA, "has nothing to train"),
    "padded": ("bloom", {SEQUENCE: 2}, "runs on the padded path"),
    "mixers": ("mixers", {SEQUENCE: 2}, "carry a state along the row"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("layouts")


@pytest.fixture(scope="module")
def settings(folder, stage_settings):
    target = tiny.write_rows(folder / "target.jsonl", tiny.pairs(64)[58:])

    def of(name, stage, model, what=None, replicas=1):
        given = stage_settings(stage, "qwen2" if model in MODELS else model, replicas) | (what or {})
        if model in MODELS:
            if not (folder / model).exists():
                architectures.save_model(MODELS[model][0], folder / model, **MODELS[model][1])
            given["model_name_or_path"] = str(folder / model)
        return given | {"output_dir": str(folder / name)} | ({"d3_target": target} if "d3_target" in given else {})

    return of


def jobs_of(ranks, folder, settings):
    for (count, name), (stage, model, what, layout) in CASES.items():
        if count == ranks:
            if not alone(folder, stage, model).exists():
                start(**settings(alone(folder, stage, model).name, stage, model, what) | NORMS)
            replicas = ranks // layout.get(PIPELINE, layout.get(SEQUENCE))
            yield settings(name, stage, model, what | layout, replicas) | NORMS
            if name in RESUMED:
                again = settings(f"{name}-resumed", stage, model, what | layout, replicas)
                yield from (again | STOPPED, again | {"resume": True})
            if name in SPILLED:
                yield settings(f"{name}-spilled", stage, model, what | layout) | {"troubles": {"no_host_memory": []}}


def alone(folder, stage, model):
    return folder / f"alone-{stage}-{model}"


@pytest.fixture(scope="module")
def two(folder, settings):
    jobs = list(jobs_of(2, folder, settings))
    start(**settings("alone-bf16", "dpo", "tied", {"dtype": "bf16"}) | NORMS)
    for name, layout in IN_BF16.items():
        jobs.append(settings(name, "dpo", "tied", layout | {"dtype": "bf16"}) | NORMS)
    start(**settings("alone-train", "train", "qwen2"))
    jobs.append(settings("train", "train", "qwen2", {SEQUENCE: 2}))
    # A run that has found its rows too long for one rank.
    start(**settings("widened", "sft", "tied") | STOPPED)
    jobs.append(settings("widened", "sft", "tied", {SEQUENCE: 2, "resume": True}))

    dropping = {"dropout": 0.1, "save_steps": 1, "dtype": "bf16", "zero_stage": 1} | CHECKPOINTED
    for flag in (PIPELINE, SEQUENCE):
        jobs.append(settings(f"{flag}-unbroken", "sft", "gpt2", dropping | {flag: 2}))
    killed = {"troubles": {"signalled": ["SIGKILL", "log", 5]}}
    first, second = (settings(f"{flag}-killed", "sft", "gpt2", dropping | {flag: 2}) for flag in (PIPELINE, SEQUENCE))
    launch(folder, {"runs": [*jobs, first | killed]}, timeout=1500, status=247)
    launch(folder, {"runs": [first | {"resume": True}, second | killed]}, status=247)
    launch(folder, {"runs": [second | {"resume": True}]})


@pytest.fixture(scope="module")
def four(folder, settings):
    jobs = list(jobs_of(4, folder, settings))
    for name, (model, layout, _) in REFUSED.items():
        jobs.append(settings(f"refused-{name}", "sft", model, layout | {"may_stop": True}))
    launch(folder, {"runs": jobs}, ranks=4, timeout=1500)


def seen(run, rank=0):
    return json.loads(Path(f"{run}.norms{rank}").read_text())


@pytest.mark.parametrize(("ranks", "name"), CASES)
def test_a_layout_gives_the_losses_gradient_norms_and_weights_of_one_rank(ranks, name, folder, request):
    request.getfixturevalue("two" if ranks == 2 else "four")
    expected = alone(folder, *CASES[ranks, name][:2])
    assert_equal_but_for_rounding(folder / name, expected)
    for rank in range(ranks):
        assert seen(folder / name, rank)["norms"] == pytest.approx(seen(expected)["norms"], rel=1e-4)
    assert len(seen(expected)["norms"]) == len(steps(expected)) > 3


@pytest.mark.parametrize("name", RESUMED)
def test_a_stopped_run_resumes_exactly(name, folder, two, four):
    assert "step-000002" in (folder / f"{name}-resumed.stopped0").read_text()
    assert_identical(folder / f"{name}-resumed", folder / name)


@pytest.mark.parametrize("flag", [PIPELINE, SEQUENCE])
def test_a_killed_run_resumes_exactly_with_dropout_and_in_bf16(flag, folder, two):
    assert_identical(folder / f"{flag}-killed", folder / f"{flag}-unbroken")


def test_a_run_may_take_up_sequence_parallelism_when_it_resumes(folder, two):
    assert_equal_but_for_rounding(folder / "widened", alone(folder, "sft", "tied"))


def test_train_splits_the_sequences_of_its_first_two_stages(folder, two):
    assert_equal_but_for_rounding(folder / "train", folder / "alone-train")


@pytest.mark.parametrize("name", IN_BF16)
def test_in_bf16_dpo_starts_at_its_reference_and_the_tied_gradient_is_whole(name, folder, two):
    assert steps(folder / name)[0]["margin"] == 0
    assert seen(folder / name)["norms"][0] == pytest.approx(seen(folder / "alone-bf16")["norms"][0], rel=0.02)


def test_a_stage_holds_its_own_blocks_and_the_embeddings_that_it_needs(folder, two):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "tied")
    needed = model.lm_head.weight.numel() + sum(each.numel() for each in model.model.layers.parameters()) / 2
    for rank in (0, 1):  # in fp32, with Adam's two moments
        assert seen(folder / "pipeline-sft", rank)["held"] == pytest.approx(3 * 4 * needed, rel=0.02)


@pytest.mark.parametrize("name", SPILLED)
def test_a_model_is_saved_by_a_host_that_has_no_room_for_it(name, folder, two):
    in_file = json.loads((folder / f"{name}-spilled.in_file").read_text())
    # A pipeline's first stage has its own blocks in memory anyway.
    of_others = r"layers\.[23]\." if name == "pipeline-sft" else r"layers\.1\." if "pipeline" in name else ""
    assert {found for weight, found in in_file.items() if re.search(of_others, weight)} == {True}
    assert_identical(folder / f"{name}-spilled", folder / name)


def test_a_pipelines_model_opens_in_plain_transformers_and_stays_tied(folder, two, tmp_path):
    moved = shutil.copytree(folder / "pipeline-sft", tmp_path / "moved")
    ours, expected = map(transformers.AutoModelForCausalLM.from_pretrained, (moved, alone(folder, "sft", "tied")))
    assert ours.lm_head.weight is ours.get_input_embeddings().weight
    ids = torch.arange(20)[None]
    torch.testing.assert_close(ours(ids).logits, expected(ids).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_split_is_refused_on_every_rank(name, folder, four):
    for rank in range(4):
        assert REFUSED[name][2] in (folder / f"refused-{name}.stopped{rank}").read_text()
