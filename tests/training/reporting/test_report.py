"""The report, on folders that these tests write. test_report_browser.py opens that of a real run."""

import base64
import io
import json
import math
import re
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from runs import ROOT, run

from training.errors import UserError
from training.reporting.report import write_report

MARKUP = '<i title="x">{{ 7 * 7 }}</i>'
DATA = {
    "train": 30,
    "eval": 5,
    "tokens": 900,
    "dropped": {"too long": 4},
    "cut": {},
    "lengths": {"p50": 30},
    "sources": [{"name": "pairs.jsonl", "rows_read": 100, "train": 30, "eval": 5}],
}


def write(folder, **files):
    """A dict becomes a JSON file, and a list a JSON Lines file."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        lines, suffix = (content, "jsonl") if isinstance(content, list) else ([content], "json")
        Path(folder, f"{name}.{suffix}").write_text(
            "".join(json.dumps({"format_version": 1} | line) + "\n" for line in lines)
        )
    return Path(folder)


def page_of(folder):
    return write_report(Path(folder)).read_text()


def words(page):
    return " ".join(re.sub(r"<style>.*?</style>|<[^>]*>", " ", page, flags=re.S).split())


def lines_of(page, title):
    """The points of each line of a chart, in pixels."""
    figure = re.search(rf"<h3>{title}</h3></figcaption>(.*?)</figure>", page, re.S)[1]
    paths = re.findall(r'class="series ([^"]*)"><path d="([^"]*)"', figure)
    return {role: np.array(re.findall(r"-?[\d.]+", path), float).reshape(-1, 2) for role, path in paths}


def losses(values):
    return [{"step": step, "loss": value} for step, value in enumerate(values, start=1)]


def window(start, order, advantage):
    figures = {"finite": True, "cost_before": 3.0, "cost_after": 0.0, "cyclic_share": 0.0, "seconds": 1.0}
    return {"start": start, "order": order, "advantage": advantage, **figures}


def expert_load(load, steps=(1, 1), model="model"):
    layers = list(range(3, 3 + len(load)))
    return {"model": model, "first_step": steps[0], "last_step": steps[1], "layers": layers, "load": load}


def suspect(row):
    return {"source": "pairs.jsonl", "row": row, "score": 1 / row, "deferred": row == 1, "unit": "line"}


def every_file(text):
    cluster = {"rows": 2, "kept": text, "removed": text, "layer": text}
    dedup = {"rows": 100, "layers": {text: {"removed": 1, "cut_passages": 0}}, "largest_clusters": [cluster]}
    dedup |= {"clusters": 1, "cluster_sizes": {"2": 1}, "diversity": {"before": {}, "after": {}}}
    data = DATA | {"dropped": {text: 4}, "cut": {text: 1}, "sources": [DATA["sources"][0] | {"name": text}]}
    audit = {"pairs": 5, "accuracy": 0.6, "accuracy_interval": [0.2, 0.9], "longer_answer_accuracy": 0.5}
    audit |= {
        "calibration": {"error": 0.1, "bins": [{"confidence": 0.7, "accuracy": 0.6, "pairs": 5}]},
        "length_correlation": None,
        "mistakes": [{"prompt": text, "chosen": text, "rejected": text, "chosen_score": 0, "rejected_score": 1}],
        "probes": [{"name": text, "mean_score": 0.0, "beats_chosen": 0.1, "beats_rejected": 0.2}],
        "warnings": [{"kind": "audited", "message": text}],
    }
    return {
        "data": {"stage": "ppo", "steps": 2, **data, "dedup": dedup},
        "summary": {"stage": "ppo", "steps": 2, "data": data},
        "times": {"seconds": {text: 1.0}},
        "audit": audit,
        "metrics": [{"step": step, "reward": step, f"reward/{text}": step} for step in (1, 2)],
        "samples": [{"step": 0, "row": 0, "prompt": text, "answer": text, "reward": None, "tokens": 3}],
        "warnings": [{"step": 1, "kind": text, "message": f"{text}."}],
        "d3_windows": [window(0, [1, 0], [[0, -1], [1, 0]])],
        "expert_load": [expert_load([[1, 3]], model=text)],
        "suspect_rows": [suspect(1) | {"source": text, "sheet": text, "excerpts": {"prompt": text}}],
    }


def test_text_from_any_file_stays_text():
    harmless, marked = (page_of(write(f"{text[:3]}/run", **every_file(text))) for text in ("PLAIN", MARKUP))
    assert re.findall(r"<\w+", marked) == re.findall(r"<\w+", harmless)
    assert marked.count("&lt;i title=&#34;x&#34;&gt;{{ 7 * 7 }}&lt;/i&gt;") == harmless.count("PLAIN") == 22


def test_text_that_cannot_be_seen_or_encoded_is_spelled_out_and_a_long_one_is_shortened():
    page = page_of(write("run", **every_file("a\x00\ud83d\u202e\u4e16" + "z" * 100_000)))
    assert "a\\x00\\ud83d\\u202e\u4e16zz" in page
    assert "[98,805 more characters]" in page


@pytest.mark.parametrize("name", every_file(""))
def test_any_file_may_be_absent_or_alone(name):
    files = every_file("text")
    own = files.pop(name)
    whole = page_of(write("whole/run", **files, **{name: own}))
    assert len(page_of(write("alone/run", **{name: own}))) < len(whole)
    assert words(page_of(write("without/run", **files))) != words(whole)


def test_the_first_twenty_suspects_are_shown_with_the_count_of_rows_put_off():
    metrics = [{"step": step, "deferred": count} for step, count in enumerate([1200.0, None, 34.0], start=1)]
    text = words(page_of(write("run", metrics=metrics, suspect_rows=list(map(suspect, range(1, 30))))))
    assert "rows put off to the last steps: 1,234 pairs.jsonl, line 1 score 1; put off pairs.jsonl, line 2" in text
    assert re.findall(r"line (\d+)", text) == [str(row) for row in range(1, 21)]


def test_an_unfinished_pipeline_shows_how_far_it_is():
    evaluations = [{"step": 0, "eval_perplexity": 50.0}, {"step": 3, "eval_perplexity": 12.5}]
    write("run/sft", summary={"stage": "sft", "steps": 3}, metrics=evaluations)
    write("run/reward", data={"stage": "reward", "steps": 40, **DATA}, metrics=losses([0.7, 0.6]))
    with Path("run/reward/metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "lo')
    text = words(page_of("run"))
    assert "run unfinished" in text
    assert "SFT held-out perplexity 50 &rarr; 12.5 after 3 steps" in text
    assert "0.7 &rarr; 0.6 unfinished: step 2 of 40" in text


def test_a_run_that_has_only_begun_has_a_report():
    Path("config.yaml").write_text("format_version: 1\n")
    assert "No stage has begun" in page_of(".")


def test_the_funnel_accounts_for_every_row():
    text = words(page_of(write("run", data={"stage": "sft", "steps": 1, **DATA})))
    assert "other stages 61 61.0% dropped: too long 4 4.0% held out 5 5.0% for training 30 30.0%" in text


def test_answers_are_paired_by_row_from_the_first_and_the_last_evaluation():
    samples = [
        {"step": step, "row": row, "prompt": f"ask{row}", "answer": f"say{row}at{step}", "reward": 1.0, "tokens": 2}
        for step, rows in ((0, (4, 9)), (5, (4, 9)), (10, (9, 4)))
        for row in rows
    ]
    found = re.findall(r"ask\d|say\w+", page_of(write("run", samples=samples)))
    assert found == ["ask4", "say4at0", "say4at10", "ask9", "say9at0", "say9at10"]


def test_warnings_come_first_and_once_each():
    files = every_file("Too long")
    files["warnings"] = [{"step": step, "kind": "kl", "message": f"KL is {step}."} for step in (3, 8)]
    files["warnings"].append({"step": 8, "kind": "audited", "message": "Too long. See the docs."})
    top = words(page_of(write("run", **files)).partition('<section id="curves">')[0])
    assert "step 8 KL is 8." in top
    assert top.count("Too long") == 1


def test_a_curve_follows_its_values_and_counts_those_that_are_not_finite():
    page = page_of(write("run", metrics=losses([4.0, None, 2.0, math.nan, 3.0])))
    points = lines_of(page, "Loss")["training"]
    scaled = (points - points.min(axis=0)) / np.ptp(points, axis=0)
    np.testing.assert_allclose(scaled, [[0, 0], [0.5, 1], [1, 0.5]], atol=1e-4)
    assert "Not finite, and left out: 2." in page


@pytest.mark.parametrize(
    "values", [[0, 0], [-2.5, -2.5], [-1, 0], [1e-5, 1e-5], [1, 1 + 1e-15], [0, 5e-324], [-1e308, 1e308], [1e308] * 2]
)
def test_flat_and_extreme_curves_stay_inside_their_chart(values):
    points = lines_of(page_of(write("run", metrics=losses(values))), "Loss")["training"]
    assert points.shape == (2, 2)
    assert ((points >= 0) & (points <= [330, 170])).all()


def test_a_curve_with_nothing_finite_says_so():
    assert "Not finite, and left out: 2." in page_of(write("run", metrics=losses([None, None])))


def test_dpo_has_its_own_curves():
    names = ("loss", "accuracy", "margin", "chosen_reward", "rejected_reward")
    lines = [{"step": step} | {side + name: step for name in names} for step in (1, 2) for side in ("", "eval_")]
    page = page_of(write("run", metrics=lines))
    assert "DPO held-out accuracy" in words(page)
    assert page.count('class="series training"><path') == page.count('class="series held-out"><path') == len(names)


def test_a_long_run_makes_a_small_file_that_still_shows_one_bad_step():
    values = [1 + 0.01 * (step % 7) for step in range(100_000)]
    values[61_234] = 9.0
    noise = np.random.default_rng(0).normal(size=(32, 32)).round(2)
    windows = [window(32 * at, list(range(32)), (noise - noise.T).tolist()) for at in range(400)]
    page = page_of(write("run", metrics=losses(values), d3_windows=windows))
    assert len(page) < 150_000
    lines = lines_of(page, "Loss")
    assert np.ptp(lines["training extremes"][:, 1]) > 100 * np.ptp(lines["training"][:, 1]) > 0


def test_the_heat_map_after_ordering_is_the_matrix_in_the_new_order():
    order, advantage = [2, 0, 1], [[0, 1, -1], [-1, 0, -1], [1, 1, 0]]
    page = page_of(write("run", d3_windows=[window(0, order, advantage)]))
    before, after = (
        np.array(Image.open(io.BytesIO(base64.b64decode(image))), int)[np.triu_indices(3, 1)]
        for image in re.findall(r"image/png;base64,([^\"]*)", page)
    )
    assert [blue > red for red, _, blue in before] == [True, False, False]
    assert [blue > red for red, _, blue in after] == [True, True, True]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("summary.json", b'{"stage": "sf', "summary.json is damaged"),
        ("summary.json", b"", "summary.json is damaged"),
        ("times.json", b'{"seconds": {"training": "long"}}', "times.json is damaged"),
        ("audit.json", b"[]", "audit.json is damaged"),
        ("data.json", b'{"format_version": 2}', "format version 2; this release reads 1"),
        ("samples.jsonl", b'{"format_version": 2}\n', "format version 2"),
        ("metrics.jsonl", b'{"step": 1}\n\xff\n{"step": 3}\n', "metrics.jsonl is damaged at line 2"),
        ("metrics.jsonl", b'{"step": 1, "loss": "low"}\n', "damaged at line 1"),
        ("d3_windows.jsonl", json.dumps(window(0, [0, 2], [[0, 1], [1, 0]])).encode(), "d3_windows.jsonl is damaged"),
        ("d3_windows.jsonl", json.dumps(window(0, [0, 1], [[0, 1], [1]])).encode(), "d3_windows.jsonl is damaged"),
        ("expert_load.jsonl", json.dumps(expert_load([[1, 2], [3]])).encode(), "expert_load.jsonl is damaged"),
        ("expert_load.jsonl", json.dumps(expert_load([[2, -1]])).encode(), "expert_load.jsonl is damaged"),
        ("notes.txt", b"", "holds no run"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        write_report(Path())
    assert not Path("report.html").exists()


def test_the_experts_load_is_a_pixel_for_each_expert_of_each_layer_at_the_start_and_the_end():
    even = np.full((48, 128), 10)
    uneven = even.copy()
    uneven[2, 5:10] = [50, 0, 0, 0, 0]
    lines = [expert_load(load.tolist(), (9 * at + 1, 9 * at + 9)) for at, load in enumerate([even, even, uneven])]
    metrics = [{"step": step, "expert_imbalance": step} for step in (1, 2)]
    page = page_of(write("run", expert_load=lines, metrics=metrics))
    images = re.findall(r'src="data:image/png;base64,([^"]*)"', page)
    first, last = (np.array(Image.open(io.BytesIO(base64.b64decode(image))), int) for image in images)
    assert first.shape == (48, 128, 3)
    assert np.argwhere((first != last).any(axis=2)).tolist() == [[2, expert] for expert in range(5, 10)]
    red, _, blue = last[2, 5:7].T
    assert (red > blue).tolist() == [True, False]
    assert "Steps 19 to 27" in page
    assert "Busiest: expert 5 of layer 5, at 5 times the mean. With no token: 4 of 6,144." in words(page)
    assert len(lines_of(page, "Imbalance of each layer")["training"]) == 48
    assert len(lines_of(page, "Imbalance of each step")["training"]) == 2


def test_the_report_goes_where_it_is_asked_to_or_says_why_not():
    folder = write("run", metrics=losses([1.0]))
    assert write_report(folder, Path("shared/a.html")) == Path("shared/a.html")
    refused = {"shared": "would replace", "run/metrics.jsonl": "would replace", "shared/a.html/b": "cannot be written"}
    for output, message in refused.items():
        with pytest.raises(UserError, match=message):
            write_report(folder, Path(output))
    assert [path.name for path in Path("shared").iterdir()] == ["a.html"]
    with pytest.raises(UserError, match="is not a folder"):
        write_report(Path("nowhere"))


def test_the_wheel_writes_a_report_without_torch(tmp_path):
    run([sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", str(tmp_path)], ROOT)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("site")
    write("run", **every_file("text"))
    code = "import sys, training.reporting.report as it; it.write_report('run'); print(it.__file__, *sys.modules)"
    source, *modules = run([sys.executable, "-c", code], tmp_path, PYTHONPATH=str(tmp_path / "site"))[0].split()
    assert Path(source).is_relative_to(tmp_path)
    assert "torch" not in modules
    assert Path("run/report.html").exists()
