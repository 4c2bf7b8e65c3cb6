"""A step does not depend on how it is cut up: by rank, by batch or by ZeRO stage."""

import json

import pytest
import tiny
import torch
from runs import flags, launch, metrics, recording_gradients, steps, weights

from training import TrainConfig, run_pipeline

pytestmark = pytest.mark.slow

MODELS = {"sft": "sft", "reward": "reward", "actor": "ppo/actor", "critic": "ppo/critic"}
# (ZeRO stage, ranks, rows per pass, accumulation): eight rows a step in every one.
BASELINE = (0, 1, 8, 1)
CUTS = [(0, 1, 1, 8), (1, 1, 2, 4), (2, 1, 2, 4), (3, 1, 2, 4), (0, 2, 4, 1), (1, 2, 2, 2), (2, 2, 2, 2), (3, 2, 2, 2)]
CASES = [("qwen2", cut) for cut in CUTS] + [("gpt2", (3, 2, 4, 1)), ("bloom", (3, 2, 2, 2))]


@pytest.fixture(scope="module")
def outputs(tmp_path_factory, model_folder):
    """The pipeline under every cut. Each phase has 17 or 21 rows, so last steps have 1 row or 5."""
    folder = tmp_path_factory.mktemp("cuts")
    lengths = [1, 99, 1, 1, 7, 99, 3]
    rows = [row | {"chosen": " cat" * lengths[index % 7]} for index, row in enumerate(tiny.pairs(61))]
    common = {"data_path": [tiny.write_rows(folder / "pairs.jsonl", rows)], "data_split": "19,23,19", "ppo_epochs": 2}
    common |= {"data_output_path": str(folder / "cache"), "max_answer_seq_len": 32, "weight_decay": 0.1}
    common["max_grad_norm"] = 3.0  # some steps are clipped and some are not
    common |= dict.fromkeys(("learning_rate", "actor_learning_rate", "critic_learning_rate"), 1e-3)
    paths, on_two_ranks = {}, []
    for layout, cut in [(layout, BASELINE) for layout in ("qwen2", "gpt2", "bloom")] + CASES:
        zero_stage, ranks, batch_size, accumulation = cut
        paths[layout, cut] = folder / f"{layout}-{'-'.join(map(str, cut))}"
        settings = common | {
            "model_name_or_path": tiny.stopping_early(model_folder(layout), folder / layout),
            "output_dir": str(paths[layout, cut]),
            "zero_stage": zero_stage,
            "per_device_train_batch_size": batch_size,
            "gradient_accumulation_steps": accumulation,
            "generation_batches": accumulation,
        }
        if ranks == 1:
            with recording_gradients(settings["output_dir"]):
                run_pipeline(TrainConfig(**settings))
        else:
            on_two_ranks.append(settings)
    # With such small chunks the longer passes fuse the head with the loss, which the baseline's never do.
    launch(folder, {"pipelines": on_two_ranks, "logits_per_chunk": 2000})
    return paths


def test_the_runs_have_short_last_steps_and_uneven_answers(outputs):
    summary = json.loads((outputs["qwen2", BASELINE] / "summary.json").read_text())
    assert [summary[stage]["data"]["train"] % 8 for stage in ("sft", "reward", "ppo")] == [1, 5, 1]
    assert any(0 < line["eos_rate"] < 1 for line in steps(outputs["qwen2", BASELINE] / "ppo"))


@pytest.mark.parametrize(("layout", "cut"), CASES, ids=str)
@pytest.mark.parametrize("stage", ["sft", "reward", "ppo"])
def test_metrics_do_not_depend_on_the_cut(layout, cut, stage, outputs):
    for line, expected in zip(*(metrics(outputs[layout, each] / stage) for each in (cut, BASELINE)), strict=True):
        assert line | {"seconds": 0} == pytest.approx(expected | {"seconds": 0}, abs=1e-4, rel=1e-4)


@pytest.mark.parametrize(("layout", "cut"), CASES, ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_saved_weights_do_not_depend_on_the_cut(layout, cut, name, outputs):
    ours, expected = (weights(outputs[layout, each] / MODELS[name]) for each in (cut, BASELINE))
    assert {key: value.shape for key, value in ours.items()} == {key: value.shape for key, value in expected.items()}
    # Adam scales the rounding noise of a gradient that is truly zero up to a full step, so a few entries may differ.
    differences = torch.cat([(ours[key] - expected[key]).abs().flatten() for key in ours])
    assert differences.quantile(0.99) < 1e-5


@pytest.mark.parametrize(("layout", "cut"), CASES, ids=str)
def test_gradient_norms_do_not_depend_on_the_cut(layout, cut, outputs):
    def norms(cut):
        by_rank = torch.tensor([json.loads(path.read_text()) for path in outputs[layout, cut].glob("gradients*.json")])
        return (by_rank.sum(dim=0) if cut[0] else by_rank[0]).sqrt().tolist()  # beyond ZeRO-0, a rank has a shard

    expected = norms(BASELINE)
    assert min(expected) < 2.9 < max(expected) == pytest.approx(3.0, abs=1e-3)
    assert norms(cut) == pytest.approx(expected, rel=1e-3)


@pytest.fixture
def sft_command(model_folder, data_file):
    return ["sft", *flags(model_name_or_path=model_folder("gpt2"), data_path=data_file)]


def test_a_slow_build_on_one_rank_outlasts_the_collectives_timeout(sft_command, tmp_path):
    launch(tmp_path, {"command": sft_command, "trouble": "slow", "seconds": 20, "collective_timeout": 10})
    assert (tmp_path / "output/sft/summary.json").exists()


def test_a_failure_on_one_rank_stops_both_with_one_message(sft_command, tmp_path):
    _, err = launch(tmp_path, {"command": sft_command, "trouble": "failing"}, status=2)
    assert err.count("error: The data file only-on-the-other-node.jsonl does not exist") == 1
    assert "Traceback" not in err
