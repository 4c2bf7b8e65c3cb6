import pytest
from troubles import start

from training.trainer import heap

LIVE = 600


@pytest.fixture
def train(monkeypatch):
    """Steps that each use some memory and leave a hole. Returns what is held after each, and the releases."""

    def run(uses, hole):
        state = {"used": 0, "holes": 0, "releases": 0}
        monkeypatch.setattr(heap, "_private_bytes", lambda: LIVE + state["used"] + state["holes"])
        monkeypatch.setattr(
            heap, "release_freed_memory", lambda: state.update(used=0, holes=0, releases=state["releases"] + 1)
        )
        watched, held = heap.Heap(), []
        for used in uses:
            state.update(used=max(state["used"], used), holes=state["holes"] + hole)
            held.append(heap._private_bytes())
            watched.after_step()
        return held, state["releases"]

    return run


def test_holes_do_not_add_up_with_the_steps(train):
    held, releases = train([400] * 1000, hole=20)
    assert max(held) <= 1.1 * held[0] + 20
    assert releases < 200


def test_a_run_without_holes_keeps_its_memory_for_speed(train):
    assert train([400, 300, 450] * 100, hole=0)[1] == 0
    assert train([100] + [900] * 100, hole=0)[1] == 1


@pytest.mark.parametrize("stage", ["sft", "ppo"])
def test_a_stage_releases_what_has_piled_up(stage, stage_settings, monkeypatch):
    held, releases = iter([100, 105, 120]), []
    monkeypatch.setattr(heap, "_private_bytes", lambda: next(held))
    monkeypatch.setattr(heap, "release_freed_memory", lambda: releases.append(True))
    start(**stage_settings(stage), max_steps=3, eval_fraction=0, output_dir="run")
    assert len(releases) == 1
