import json
import sys
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from off_policy import LIMIT, LOSSES, TEMPERATURE, groups_with_holes, our_loss
from plain_rl import advantage_inputs
from runs import run, steps
from safetensors.torch import load_file, save_file
from torch.nn.utils.rnn import pad_sequence
from troubles import start

from training.algorithms.tables import ADVANTAGE_ESTIMATORS
from training.models import heads
from training.rollout.episodes import EpisodeBatch

pytestmark = pytest.mark.slow

ROWS = tiny.pairs(8)
REWARDS = [[0.0, 1.0, 1.0, 0.0], [2.5, -1.0, 0.25, 7.0], [3.0, 3.0, 3.0, 3.0], [0.0, 0.0, 0.0, 0.001]]
REWARDS += [[1.0, None, 4.0, 2.0], [None, None, 5.0, None], [None] * 4]
DPO = {"beta": 0.3, "learning_rate": 1e-3, "lr_scheduler_type": "constant", "max_steps": 4}
DPO |= {"per_device_train_batch_size": len(ROWS)}
LAYOUT = "llama"  # TRL pads prompts on the left, which shifts GPT-2's absolute positions
# Each loss alone, and with top-p and truncated episodes masked.
CASES = {f"{name}-{top_p}": (name, top_p) for name in LOSSES for top_p in (1, 0.7)}


def pool(model_folder, top_p):
    groups, insides = groups_with_holes(transformers.AutoModelForCausalLM.from_pretrained(model_folder(LAYOUT)), top_p)
    for group in groups:
        for episode in group:
            episode.sampling_log_probs = torch.empty(0)
    return groups, insides


def as_trl_inputs(groups, insides, masks):
    """What its generation step hands to its loss."""
    batch = EpisodeBatch(groups)
    episodes = batch.episodes

    def padded(rows, side="right"):
        return pad_sequence(list(rows), batch_first=True, padding_side=side)

    scores = torch.stack([each.score for each in episodes]).view(-1, 2)
    inputs = {
        "prompt_ids": padded((each.prompt for each in episodes), "left"),
        "prompt_mask": padded((torch.ones_like(each.prompt) for each in episodes), "left"),
        "completion_ids": padded(each.answer for each in episodes),
        "completion_mask": padded(torch.ones_like(each.answer) * ~(each.is_truncated & masks) for each in episodes),
        "tool_mask": batch.mask.long(),
        "advantages": (scores - scores.mean(dim=1, keepdim=True)).flatten(),
        "old_per_token_logps": batch.padded("log_probs"),
        "ref_per_token_logps": batch.padded("reference_log_probs"),
    }
    inputs["num_items_in_batch"] = (inputs["completion_mask"] * batch.mask).sum()
    if insides[0] is not None:
        inside = torch.cat(insides)
        inputs["sampling_mask"] = torch.full((*batch.mask.shape, inside.shape[1]), -1)
        inputs["sampling_mask"][..., 0] = inputs["completion_ids"]
        inputs["sampling_mask"][batch.mask] = torch.arange(inside.shape[1]).where(inside, -1)
    return inputs


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("trl")


@pytest.fixture(scope="module")
def trl(folder, model_folder):
    job = {"model": model_folder("gpt2"), "rows": ROWS, "rewards": REWARDS, "dpo": DPO, "losses": {}}
    for case, (name, top_p) in CASES.items():
        save_file(as_trl_inputs(*pool(model_folder, top_p), masks=top_p < 1), folder / f"{case}.inputs")
        settings = dict(zip(("epsilon", "epsilon_high"), LOSSES[name], strict=True))
        settings |= {"loss_type": name, "beta": 0.25, "temperature": TEMPERATURE, "max_completion_length": LIMIT}
        if name == "gspo":
            settings |= {"loss_type": "grpo", "importance_sampling_level": "sequence"}
        job["losses"][case] = {"model": model_folder(LAYOUT), "settings": settings, "inputs": f"{case}.inputs"}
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


@pytest.mark.parametrize("name", ["group", "batch", "none", "rloo"])
def test_the_advantages_are_trls(name, trl):
    scores = [torch.nan if reward is None else reward for group in REWARDS for reward in group]
    estimator, scaling = ("rloo", "group") if name == "rloo" else ("grpo", name)
    inputs = advantage_inputs(scores, torch.ones(len(scores), 1).bool(), group_size=4, scale_rewards=scaling)
    assert ADVANTAGE_ESTIMATORS[estimator].function(inputs).flatten().tolist() == pytest.approx(trl[name], abs=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_the_policy_losses_and_their_gradients_are_trls(case, trl, folder, model_folder, monkeypatch):
    monkeypatch.setattr(heads, "rows_per_chunk", lambda _: 8)
    name, top_p = CASES[case]
    model = tiny.load_language_model(model_folder(LAYOUT))
    settings = {"advantage": "grpo", "scale_rewards": False, "mask_truncated_completions": top_p < 1}
    means = our_loss(model, pool(model_folder, top_p)[0], name, 2, **settings)
    assert means["loss"] == pytest.approx(trl[f"loss/{case}"], abs=1e-5)
    gradients = {key: each.grad for key, each in model.transformer.named_parameters()}
    torch.testing.assert_close(gradients, load_file(folder / f"{case}.safetensors"), atol=1e-5, rtol=1e-4)
