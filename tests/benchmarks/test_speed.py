import json
from pathlib import Path

import pytest
import tiny
import torch

from data_utils.batching import shared_prefix_length
from training.objectives.language import SFTObjective
from training.objectives.preference import DPOObjective
from training.objectives.reward import PairwiseObjective

IDS = tiny.random_ids(20, 0)
PAIR = {"chosen": IDS, "rejected": torch.cat([IDS[:12], tiny.random_ids(5, 1)]), "reference": torch.zeros(2)}


@pytest.fixture(autouse=True)
def benchmark_modules(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks/speed")


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["llama", "gpt2"])
@pytest.mark.parametrize("work", ["sft", "reward", "dpo"])
def test_the_flops_that_count_as_needed_are_no_more_than_those_that_run(layout, work, model_folder):
    from arithmetic import needed_flops

    folder, shared = model_folder(layout, classifier=work == "reward"), shared_prefix_length([IDS, PAIR["rejected"]])
    model = tiny.load_scalar_model(folder) if work == "reward" else tiny.load_language_model(folder)
    row = {"input_ids": IDS, "labels": IDS.where(torch.arange(20) > 11, -100)} if work == "sft" else PAIR
    given = row if work == "sft" else {f"{side}_ids": PAIR[side] for side in ("chosen", "rejected")}
    if work == "dpo":
        given = {name: ids[shared:] for name, ids in given.items()} | {"prompt_ids": IDS[:shared]}
    objective = {"sft": SFTObjective(), "reward": PairwiseObjective(), "dpo": DPOObjective(0.1, 99)}[work]
    with tiny.counting_flops() as counter, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        objective.sums(model, [row])["loss"].backward()
        if work == "dpo":
            objective.log_probs(model, [row])
    needed = needed_flops(folder, work, [{name: ids.tolist() for name, ids in given.items()}])
    # Attention computes the masked half too, and the last block has queries for every position.
    assert 0.7 < needed / counter.get_total_flops() < 1


def result(*values, seconds=1.0, **more):
    checks = [dict.fromkeys(("loss", "reward", "log_prob"), value) for value in values]
    figures = {"seconds": seconds, "flops": 78e9, "matmul_rate": 1e11 / seconds}
    steps = [{"check": check, "answers": [[check["loss"]]], **figures} for check in checks]
    return {"steps": steps, "peak": 3e9, "above_state": 1e9, **more}


@pytest.mark.parametrize(
    ("work", "agreeing", "differing"),
    [
        ("sft", (2.0005, 3), (2, 3.1)),
        ("grpo", (2, 9), (2.1, 3)),  # after the first step, each side samples its own answers
        ("generation", (2, 9), (4, 3)),
    ],
)
def test_sides_that_compute_different_things_are_told_apart(work, agreeing, differing):
    from agreement import disagreement

    assert disagreement(work, "fp32", result(2, 3), result(*agreeing)) is None
    assert disagreement(work, "fp32", result(2, 3), result(*differing))


def test_equal_losses_on_other_rows_or_threads_are_not_the_same_work():
    from agreement import disagreement

    ours = {"steps": [{"check": {"loss": 0.69, "tokens": 1000}, "peers_tokens": 900}]}
    assert disagreement("dpo", "bf16", ours, result(0.69)) == "1000 tokens against 900"
    assert disagreement("dpo", "bf16", result(2, threads=2), result(2, threads=1)) == "2 threads against 1"


def test_the_table_stars_misses_and_says_what_it_lacks():
    import table

    def sides(*peer_losses, seconds):
        peer = result(*peer_losses, seconds=seconds, version="1.20.0", tuning=["bf16 weights"], above_state=5e8)
        found = {"ours in bf16": result(2, 3), "ours in fp32": result(2, 3, seconds=2.5), "TRL": peer}
        return {side: each | {"side": side} for side, each in found.items()}

    rows = {"sft": sides(2, 3, seconds=1.6), "reward": sides(2, 4, seconds=9), "dpo": sides(2, 3, seconds=2.6)}
    rows["generation"] = {"vLLM": {"reason": "skipped"}}
    rows["mistakes"] = {"ours in bf16": {"seconds": {"column": 1.2}}}
    text = table.render({"hardware": "A CPU", "on_gpu": False, "dtype": "bf16", "model": "a/b", "scale": 1}, rows)
    for expected in (
        "| SFT in bf16 | 1 s | TRL 1.20 | 1.6 s | 1.60\\* (1.7) |",
        "| SFT in bf16 | 1 s | ours in fp32 | 2.5 s | 2.50 (2) |",
        "| 78%\\* (80%) |",
        "| 78% (75%) |",
        "| 9 s | none: the loss is 3 against 4 |",
        "| 2.60 (2.5) |",
        "| A mistyped column fails | 1.20 s\\* (1 s) |",
        "| SFT | ours in bf16 |  | 1.00\\* |",
        "loses small updates",
        "Not measured: Generation, vLLM (skipped); Generation; PPO; GRPO; a CPU with AMX",
    ):
        assert expected in text
    page = (Path(__file__).parents[2] / "docs/results.md").read_text()
    assert text in table.placed(text, page)
    assert table.placed("", table.placed(text, page)) == table.placed("", page)


def test_a_run_goes_on_with_what_is_missing_or_failed_and_reads_no_other_machines_results(tmp_path):
    from compare import Results

    def failing(last_line):
        def measure():
            raise ChildProcessError(f"status 1\n{last_line}\n")

        return measure

    results = Results(tmp_path, {"hardware": "one"})
    assert "skipped" in results.ensure("ppo", "TRL", failing("ModuleNotFoundError: No module named 'trl'"))["reason"]
    assert not results.failed
    results.ensure("sft", "TRL", failing("ValueError"))
    assert results.failed
    for row in ("ppo", "sft"):
        results.ensure(row, "ours in bf16", lambda: result(1))
    results.ensure("ppo", "TRL", lambda: result(2))
    again = Results(tmp_path, {"hardware": "one"})
    assert again.ensure("ppo", "TRL", failing("ValueError"))["steps"] == result(2)["steps"]
    assert list(again.of("ppo")) == ["TRL"]  # ours has yet to replay its answers
    assert "ours in bf16" in again.of("sft")
    assert not Results(tmp_path, {"hardware": "another"}).of("ppo")


def test_a_peer_is_timed_at_the_fastest_tuning_of_each_axis(tmp_path, monkeypatch):
    import search

    costs = {"a, x": 3, "b, x": 2, "c, x": "slower", "b, y": 1, "b, z": 1.5}
    limits = []

    def in_a_new_process(_side, _folder, job, names):
        limits.append(job.get("give_up_after"))
        cost = costs[", ".join(names)]
        return cost if cost == "slower" else result(0, 0, seconds=cost)

    job = {"axes": [{name: {} for name in names} for names in ("abc", "xyz")], "steps_to_compare": 2}
    (tmp_path / "job.json").write_text(json.dumps(job | {"steps": [[{"prompt": [1]}]] * 2}))
    monkeypatch.setattr(search, "_in_a_new_process", in_a_new_process)
    monkeypatch.setattr("sys.argv", ["side", str(tmp_path)])
    search.run_at_its_best(None, "1.0")
    found = json.loads((tmp_path / "result.json").read_text())
    assert (found["tuning"], found["trials"]) == (["b", "y"], costs)
    assert limits == [0, 3, 2, 2, 1, None]


def test_a_part_that_outlasts_its_time_is_ended_and_keeps_its_log(tmp_path):
    from offline import run_part

    assert run_part(["sh", "-c", 'test "$HF_HUB_OFFLINE" = 1 && echo first'], tmp_path / "log", 60)
    assert not run_part(["sh", "-c", "sleep 600"], tmp_path / "log", 0.1)
    assert (tmp_path / "log").read_text().split() == ["first", "Stopped", "after", "0.1", "s."]
