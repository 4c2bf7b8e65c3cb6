"""Rows that go or stay for other reasons than a copy: the domain cap and the topic floor."""

import pytest
from texts import WORDS, run, text, write

from data_utils.errors import DataError


def pages(domain, texts):
    return [{"text": each, "url": f"http://{domain.format(at)}/{at}"} for at, each in enumerate(texts)]


def test_the_domain_cap_levels_the_largest_domains():
    domains = ["big.org"] * 60 + ["mid.org"] * 20 + [f"site{letter}.org" for letter in "abcdefghijkl"]
    rows = [{"text": text(row), "url": f"http://{domain}/{row}"} for row, domain in enumerate(domains)]
    result = run(rows, domain_cap=0.25)
    assert result.rows == rows[:6] + rows[60:66] + rows[80:]
    diversity = result.summary["diversity"]
    assert diversity["after"]["domain_entropy"] > diversity["before"]["domain_entropy"]
    with pytest.raises(DataError, match="only 2 domains"):
        run(rows[:80], domain_cap=0.25)


def test_the_topic_floor_keeps_a_topic_of_duplicates():
    rows = [{"text": text(0), "category": topic} for topic in "aaabbb"]
    assert len(run(rows).rows) == 1
    assert set(run(rows, topic_floor=2).gone) == {2, 5}


def test_the_cap_is_a_share_of_what_is_left_after_near_copies():
    big, small = pages("big.org", map(text, range(10))), pages("s{}.org", map(text, range(10, 19)))
    mirrors = pages("m{}.org", [f"{text(10)} {word}" for word in WORDS[:90]])
    assert run(big + small + mirrors, domain_cap=0.1).rows == big[:1] + small


@pytest.mark.parametrize("ending", ["", " more"])
def test_a_small_domain_s_copy_stands_in_for_a_capped_row(ending):
    big = pages("big.org", [*map(text, range(30)), text(20), *(f"{text(20)} {word}" for word in WORDS[:300])])
    small = pages("s{}.org", [*map(text, range(30, 38)), text(20) + ending, text(20) + ending, text(0) + ending])
    result = run(big + small, domain_cap=0.25)
    assert result.rows == big[:2] + small[:9]
    assert [result.gone[row] for row in (20, 30, 31, len(big) + 9, len(big) + 10)] == [None] * 3 + [len(big) + 8, 0]


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"domain_cap": 0.2}, {"index": "index"}])
def test_the_floor_brings_back_no_leak(settings):
    rows = pages("big.org", map(text, range(20))) + pages("s{}.org", map(text, range(20, 40)))
    rows = [row | {"topic": "rare" if at == 19 else "usual"} for at, row in enumerate(rows)]
    run(rows, output="before.jsonl", **settings)
    assert 19 in run(rows, against=write("eval.jsonl", [text(19)]), topic_floor=1, **settings).gone
