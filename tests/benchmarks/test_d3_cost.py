import sys
from pathlib import Path

import psutil
import pytest
from runs import ROOT

STEPS = """
import sys
from d3_cost import end_turn
for _ in range(int(sys.argv[2])):
    with open("turns", "a") as file:
        file.write(sys.argv[1])
    end_turn()
sys.exit(int(sys.argv[3]))
"""


@pytest.fixture
def take_turns(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT / 'benchmarks'}")
    from d3_cost import take_turns

    return lambda *runs: take_turns([[sys.executable, "-c", STEPS, *run.split()] for run in runs])


def test_runs_take_one_step_each_in_turn(take_turns):
    assert len(take_turns("a 3 0", "b 1 0", "c 2 0")) == 3
    assert Path("turns").read_text() == "abcaca"


def test_a_failed_run_leaves_no_other_one_waiting(take_turns):
    before = set(psutil.Process().children())
    with pytest.raises(SystemExit, match="failed"):
        take_turns("a 5 0", "b 1 1")
    assert Path("turns").read_text() == "aba"
    assert set(psutil.Process().children()) <= before


def test_a_run_that_is_killed_while_it_waits_has_failed(take_turns):
    import d3_cost

    waits = "import os, d3_cost; print(os.getpid(), file=open('pid', 'w'), flush=True); d3_cost.end_turn()"
    kills = (
        "import psutil; run = psutil.Process(int(open('pid').read())); run.kill()\n"
        "while run.status() != psutil.STATUS_ZOMBIE or run.num_threads() > 1: pass"
    )
    with pytest.raises(SystemExit, match="failed"):
        d3_cost.take_turns([[sys.executable, "-c", code] for code in (waits, kills)])
