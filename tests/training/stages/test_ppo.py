import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from runs import steps

from training import PPOConfig, RewardConfig, SFTConfig, run_ppo, run_reward, run_sft
from training.errors import UserError
from training.objectives.reward import PairwiseObjective
from training.rollout.experience import ExperienceMaker
from training.trainer.rl import learner

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trained(tmp_path_factory, model_folder):
    """An actor that ends its answers in "good" or "bad" equally often, and a reward model that prefers "good"."""
    folder, rows = tmp_path_factory.mktemp("trained"), tiny.pairs(300)
    either = [row | {"chosen": row["rejected"]} if index % 2 else row for index, row in enumerate(rows)]
    common = {"data_output_path": folder / "cache", "learning_rate": 5e-3, "num_train_epochs": 5}
    sft = {"data_path": tiny.write_rows(folder / "either.jsonl", either), "data_split": "1,0,0"}
    run_sft(SFTConfig(model_name_or_path=model_folder("gpt2"), output_dir=folder / "sft", **sft, **common))
    reward = {"data_path": tiny.write_rows(folder / "pairs.jsonl", rows), "data_split": "0,1,0"}
    run_reward(RewardConfig(model_name_or_path=folder / "sft", output_dir=folder / "reward", **reward, **common))
    return folder


@pytest.fixture
def ppo(trained):
    defaults = {"actor_model_name_or_path": trained / "sft", "critic_model_name_or_path": trained / "reward"}
    defaults |= {"data_path": trained / "pairs.jsonl", "data_split": "0,0,1", "eval_fraction": 0.2, "output_dir": "ppo"}
    defaults |= {"max_answer_seq_len": 10, "actor_learning_rate": 1e-3, "critic_learning_rate": 1e-3}
    return lambda **changes: run_ppo(PPOConfig(**defaults | changes))


@pytest.fixture
def collected(monkeypatch):
    """Every (maker, episodes) of the run, evaluations included."""
    calls, collect = [], ExperienceMaker.collect

    def recording(maker, *arguments, **options):
        calls.append((maker, collect(maker, *arguments, **options)))
        return calls[-1][1]

    monkeypatch.setattr(ExperienceMaker, "collect", recording)
    return calls


def edited_copy(folder, file, **changes):
    copy = Path(shutil.copytree(folder, "edited"))
    (copy / file).write_text(json.dumps(json.loads((copy / file).read_text()) | changes))
    return copy


def good_share(episodes, trained):
    tokenizer = transformers.AutoTokenizer.from_pretrained(trained / "sft")
    return sum("bad" not in (text := tokenizer.decode(each.answer)) and "good" in text for each in episodes) / len(
        episodes
    )


@pytest.mark.parametrize("checkpoint", [{"do_sample": False, "top_k": 5}, {"do_sample": True, "top_k": 1}])
def test_it_samples_and_the_first_update_is_on_policy(checkpoint, ppo, trained, collected, tmp_path):
    actor = edited_copy(trained / "sft", "generation_config.json", **checkpoint)
    assert json.loads((actor / "config.json").read_text())["resid_pdrop"] == 0.1
    data = tiny.write_rows(tmp_path / "same.jsonl", [{"prompt": "red cat"}] * 16)
    ppo(actor_model_name_or_path=actor, data_path=data, temperature=0.6, max_steps=2)
    assert len({tuple(episode.answer.tolist()) for episode in collected[0][1]}) > 8
    first, second = steps("ppo")
    assert (first["kl"], first["ratio"], first["clip_fraction"]) == pytest.approx((0, 1, 0), abs=1e-5)
    assert abs(second["kl"]) > 1e-3


@pytest.mark.parametrize("zero_stage", [0, 2, 3])
def test_the_first_update_is_on_policy_in_bf16(zero_stage, ppo):
    ppo(dtype="bf16", max_steps=2, actor_zero_stage=zero_stage, critic_zero_stage=zero_stage)
    first, second = steps("ppo")
    assert (first["kl"], first["ratio"], first["clip_fraction"]) == pytest.approx((0, 1, 0), abs=1e-5)
    assert abs(second["kl"]) > 1e-3


def test_ppo_reads_the_very_score_that_the_reward_loss_uses(ppo, collected):
    summary = ppo(max_steps=1, max_answer_seq_len=4)
    maker, episodes = collected[1]
    stop = torch.tensor(maker.stop_ids[:1])
    assert 0 < steps("ppo")[0]["eos_rate"] < 1
    assert summary["before"]["eval_kl"] == pytest.approx(0, abs=1e-5)
    for episode in episodes:
        assert len(episode.answer) == len(episode.log_probs) == len(episode.reference_log_probs) == len(episode.values)
        sequence = torch.cat([episode.prompt, episode.answer[episode.answer != stop], stop])
        with maker.reward_model() as model:
            in_training = PairwiseObjective().sums(model, [{"chosen": sequence, "rejected": sequence}])["score"]
        assert float(episode.score) == pytest.approx(float(in_training), abs=1e-5)


def test_eos_first_is_an_episode_of_one_action(ppo, trained, collected):
    folder = shutil.copytree(trained / "sft", "silent")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        model.transformer.ln_f.weight.zero_()
        model.transformer.ln_f.bias.fill_(1)
        model.lm_head.weight[model.config.eos_token_id] = 1
    model.save_pretrained(folder)
    ppo(actor_model_name_or_path=folder, max_steps=3)
    assert [(line["answer_length"], line["eos_rate"], line["updates"]) for line in steps("ppo")] == [(1, 1, 1)] * 3
    prompts = [tuple(episode.prompt.tolist()) for _, episodes in collected[1:-1] for episode in episodes]
    assert len(set(prompts)) == 3 * 16


def test_scores_far_below_the_clip_train_as_centred_ones_do(ppo, trained):
    offset = json.loads((trained / "reward/config.json").read_text())["d3rlhf"]["score_offset"]
    low = edited_copy(trained / "reward", "config.json", d3rlhf={"format_version": 1, "score_offset": offset + 40})
    ppo(max_steps=3)
    ppo(max_steps=3, critic_model_name_or_path=low, output_dir="low")
    for centred, shifted in zip(steps("ppo"), steps("low"), strict=True):
        assert shifted["reward"] == pytest.approx(centred["reward"] - 40, abs=1e-3)
        assert shifted["value_loss"] == pytest.approx(centred["value_loss"], abs=1e-3)


def test_a_pool_of_four_batches_reused_four_times_learns(ppo, trained, collected, monkeypatch):
    updates, accumulate = [], learner.accumulate

    def recording(model, objective, rows, size):
        if model.name == "actor":
            updates.append(frozenset(tuple(row[0].prompt.tolist()) for row in rows))
        return accumulate(model, objective, rows, size)

    monkeypatch.setattr(learner, "accumulate", recording)
    unseen = tiny.write_rows(trained / "unseen.jsonl", tiny.pairs(600)[300:])  # only those can be held out
    summary = ppo(
        data_path=unseen, generation_batches=4, ppo_epochs=4, num_train_epochs=2, eval_fraction=0.3, max_eval_rows=90
    )
    assert good_share(collected[-1][1], trained) > good_share(collected[0][1], trained) + 0.2
    assert summary["after"]["eval_reward"] > summary["before"]["eval_reward"]
    assert [(line["answers"], line["updates"]) for line in steps("ppo")] == ([(64, 16)] * 3 + [(18, 8)]) * 2
    assert max(line["clip_fraction"] for line in steps("ppo")) > 0
    assert len(set(updates[:16])) == 16
    assert len({frozenset().union(*updates[start : start + 4]) for start in range(0, 16, 4)}) == 1


def test_the_kl_penalty_holds_the_policy_back_and_can_adapt(ppo):
    free, held = (ppo(kl_coef=weight, output_dir=str(weight), max_steps=12)["after"]["eval_kl"] for weight in (0, 20))
    assert held < free / 2
    ppo(target_kl=1e-4, kl_horizon=16, max_steps=5)
    weights = [line["kl_coef"] for line in steps("ppo")]
    assert weights[1] < weights[0] == 0.05
    assert weights[-1] > weights[1]


def test_an_answer_may_fill_the_models_last_position(ppo, model_folder, tmp_path, tokenizer_of):
    data = tiny.write_rows(tmp_path / "one.jsonl", [{"prompt": "cloud " * 300}])
    settings = {"actor_model_name_or_path": model_folder("gpt2"), "data_path": data, "max_prompt_seq_len": 250}
    with pytest.raises(UserError, match=r"257 tokens.*only 256 positions"):
        ppo(max_answer_seq_len=7, **settings)
    assert ppo(max_answer_seq_len=6, **settings)["tokens"] == 256


def test_models_in_the_wrong_role_are_refused(ppo, trained, model_folder):
    with pytest.raises(UserError, match="no trained head"):
        ppo(critic_model_name_or_path=trained / "sft")
    with pytest.raises(UserError, match="different vocabularies"):
        ppo(critic_model_name_or_path=model_folder("llama", classifier=True))
    with pytest.raises(UserError, match="causal language model"):
        ppo(actor_model_name_or_path=trained / "reward")
