import json
import sys

import pytest
import tiny
from runs import ROOT, recording_gradients, run, steps
from troubles import start

from data_utils.batching import epoch_batches

pytestmark = pytest.mark.slow

PAIRS = [row | {side: f" cat dog{row[side]}" for side in ("chosen", "rejected")} for row in tiny.pairs(8)]
ANSWERS = [
    {"prompt": row["prompt"], "completion": row["chosen" if at % 3 else "rejected"], "label": bool(at % 3)}
    for at, row in enumerate(PAIRS)
]
COMMON = {"beta": 0.3, "learning_rate": 1e-3, "lr_scheduler_type": "constant", "max_steps": 4, "seed": 7}
COMMON |= {"per_device_train_batch_size": len(PAIRS), "max_grad_norm": 1e6}
SETTINGS = {"ipo": COMMON, "simpo": COMMON | {"beta": 2, "simpo_gamma": 0.8}, "orpo": COMMON}
SETTINGS["kto"] = COMMON | {"desirable_weight": 1.5, "undesirable_weight": 0.7}
NAMES = {"margin": "rewards/margins", "chosen_reward": "rewards/chosen", "rejected_reward": "rewards/rejected"}


@pytest.fixture(scope="module")
def trl(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("trl")
    (order,) = epoch_batches(len(ANSWERS), len(ANSWERS), COMMON["seed"], 0)
    job = {"model": model_folder("gpt2"), "pairs": PAIRS, "answers": [ANSWERS[at] for at in order], **SETTINGS}
    (folder / "job.json").write_text(json.dumps(job))
    run([sys.executable, ROOT / "tests/support/trl_preferences.py", "job.json", "found.json"], folder, timeout=600)
    return json.loads((folder / "found.json").read_text())


@pytest.mark.parametrize("name", SETTINGS)
def test_losses_rewards_and_gradient_norms_are_trls_step_for_step(name, trl, model_folder, tmp_path):
    path = tiny.write_rows(tmp_path / "rows.jsonl", ANSWERS if name == "kto" else PAIRS)
    settings = {"stage": "kto"} if name == "kto" else {"stage": "dpo", "loss_type": name}
    settings |= SETTINGS[name] | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    with recording_gradients(tmp_path):
        start(**settings, model_name_or_path=model_folder("gpt2"), data_path=path, eval_fraction=0, output_dir="run")
    squares = json.loads((tmp_path / "gradients0.json").read_text())
    for ours, square, theirs in zip(steps("run"), squares, trl[name], strict=True):
        for key in ("loss", *NAMES, *["kl"] * (name == "kto")):
            assert ours[key] == pytest.approx(theirs[NAMES.get(key, key)], abs=1e-4), key
        assert square**0.5 == pytest.approx(theirs["grad_norm"], rel=1e-3)
    assert name != "kto" or steps("run")[-1]["kl"] > 1
