import json
import sys
from pathlib import Path

import pytest
import tiny
import torch
from plain_rl import advantage_inputs
from runs import run, steps
from troubles import start

from training.algorithms.tables import ADVANTAGE_ESTIMATORS

pytestmark = pytest.mark.slow

ROWS = tiny.pairs(8)
REWARDS = [[0.0, 1.0, 1.0, 0.0], [2.5, -1.0, 0.25, 7.0], [3.0, 3.0, 3.0, 3.0], [0.0, 0.0, 0.0, 0.001]]
DPO = {"beta": 0.3, "learning_rate": 1e-3, "lr_scheduler_type": "constant", "max_steps": 4}
DPO |= {"per_device_train_batch_size": len(ROWS)}


@pytest.fixture(scope="module")
def trl(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("trl")
    job = {"model": model_folder("gpt2"), "rows": ROWS, "rewards": REWARDS, "dpo": DPO}
    (folder / "job.json").write_text(json.dumps(job))
    command = [sys.executable, Path(__file__).parents[2] / "support/trl_program.py", "job.json", "found.json"]
    run(command, folder, timeout=600)
    return json.loads((folder / "found.json").read_text())


def test_dpo_has_trls_losses_and_margins_step_for_step(trl, model_folder, tmp_path):
    data = {"data_path": tiny.write_rows(tmp_path / "pairs.jsonl", ROWS), "data_split": "0,1,0", "eval_fraction": 0}
    start("dpo", model_name_or_path=model_folder("gpt2"), output_dir="run", **data, **DPO)
    for ours, theirs in zip(steps("run"), trl["dpo"], strict=True):
        assert (ours["loss"], ours["margin"]) == pytest.approx((theirs["loss"], theirs["rewards/margins"]), abs=1e-4)
    assert steps("run")[-1]["loss"] < 0.5


@pytest.mark.parametrize("name", ["grpo", "rloo"])
def test_the_advantages_are_trls(name, trl):
    inputs = advantage_inputs(torch.tensor(REWARDS).flatten(), torch.ones(16, 1).bool(), group_size=4)
    assert ADVANTAGE_ESTIMATORS[name].function(inputs).flatten().tolist() == pytest.approx(trl[name], abs=1e-5)
