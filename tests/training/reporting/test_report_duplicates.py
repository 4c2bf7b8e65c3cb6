"""What a training run with --dedup records of its clusters and its diversity."""

import shutil

import pytest
from texts import text, write

from data_utils import create_prompt_dataset
from training.reporting.data_report import figures


@pytest.fixture
def figures_of(tokenizer_of):
    def build(path, phase=1, **options):
        tokenizer = tokenizer_of("gpt2")
        return figures(*create_prompt_dataset(-1, path, "1,1,1", "cache", phase, 1, tokenizer, 4000, **options))

    return build


def row(topic, ending=""):
    return {"prompt": f"{text(topic, 60)}{ending}", "chosen": f"good {topic}", "rejected": f"bad {topic}"}


@pytest.fixture
def repeats():
    return write("in.jsonl", [*map(row, range(30)), row(3), *[row(7)] * 4, row(7, " thanks")])


def test_clusters_are_counted_and_the_largest_come_first(figures_of, repeats):
    found = figures_of(repeats, dedup=True)["dedup"]
    assert (found["rows"], found["clusters"]) == (36, 2)
    assert sum(layer["removed"] for layer in found["layers"].values()) == 6
    assert {size: count for size, count in found["cluster_sizes"].items() if count} == {"2": 1, "5 to 9": 1}
    assert [cluster["rows"] for cluster in found["largest_clusters"]] == [6, 2]
    assert found["largest_clusters"][0]["kept"] == f"{text(7, 60)[:160]}...\ngood 7\nbad 7"
    before, after = found["diversity"]["before"], found["diversity"]["after"]
    assert after["tokens"] / before["tokens"] == pytest.approx(30 / 36, abs=0.01)
    assert after["distinct_ngram_share"] > before["distinct_ngram_share"]


def test_a_cluster_is_shown_with_its_least_similar_row(figures_of):
    original = {"prompt": text("ask", 60), "chosen": text("good", 60), "rejected": text("bad", 60)}
    rows = [*map(row, range(30)), original, original, original | {"chosen": f"Indeed {original['chosen']}"}, original]
    [cluster] = figures_of(write("in.jsonl", rows), dedup=True)["dedup"]["largest_clusters"]
    assert (cluster["rows"], "Indeed" in cluster["kept"], "Indeed" in cluster["removed"]) == (4, False, True)


def test_every_phase_and_a_cache_hit_have_the_same_figures(figures_of, repeats):
    first, hit, other = (figures_of(repeats, phase, dedup=True) for phase in (1, 1, 2))
    assert hit["cache"] == "hit"
    assert first["dedup"] == hit["dedup"] == other["dedup"]


def test_there_are_no_figures_without_deduplication_or_its_cache(figures_of, repeats, tmp_path):
    assert "dedup" not in figures_of(repeats)
    figures_of(repeats, dedup=True)
    shutil.rmtree(next(tmp_path.glob("cache/dedup-*")))
    assert "dedup" not in figures_of(repeats, dedup=True)
