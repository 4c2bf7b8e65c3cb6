"""The actor's objective on episodes whose masks have holes, against the papers on plain Transformers."""

import pytest
import tiny
import torch
import transformers
from off_policy import LIMIT, LOSSES, TEMPERATURE, groups_with_holes, our_loss
from plain_rl import plain_gae, plain_log_probs, plain_mean, plain_token_losses, plain_whitened
from torch.testing import assert_close

from training import PPOConfig
from training.models import heads
from training.models.heads import HeadOutput
from training.objectives.policy import PolicyObjective, ValueObjective, set_advantages
from training.rollout.episodes import Episode, EpisodeBatch, as_episodes, as_tensors

CPU = torch.device("cpu")


def assert_same_gradients(model, plain):
    gradients = ([each.grad for each in side.parameters()] for side in (model.transformer, plain))
    assert_close(*gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("unknown", "top_p", "masks"), [(None, 1, False), ("sampling_log_probs", 0.7, True), ("log_probs", 0.7, False)]
)
@pytest.mark.parametrize("loss_type", LOSSES)
@pytest.mark.parametrize(
    ("layout", "chunk", "groups_per_pass"), [("llama", 3, 3), ("llama", 8, 1), ("llama", 999, 2), ("bloom", 3, 2)]
)
def test_the_loss_and_its_gradient_are_the_papers_however_they_are_cut(
    unknown, top_p, masks, loss_type, layout, chunk, groups_per_pass, model_folder, monkeypatch
):
    monkeypatch.setattr(heads, "rows_per_chunk", lambda _: chunk)
    plain = transformers.AutoModelForCausalLM.from_pretrained(model_folder(layout))
    groups, insides = groups_with_holes(plain, top_p)
    terms, weights = [], []
    for group in groups:
        scores = torch.stack([episode.score for episode in group])
        advantages = (scores - scores.mean()) / (1 if loss_type == "dr_grpo" else scores.std() + 1e-4)
        for episode, advantage in zip(group, advantages, strict=True):
            log_probs = plain_log_probs(plain, episode, TEMPERATURE, insides.pop(0))
            old = log_probs.detach() if unknown == "log_probs" else episode.log_probs[episode.action_mask]
            sampled = old if unknown == "sampling_log_probs" else episode.sampling_log_probs[episode.action_mask]
            weights.append(torch.minimum(old.exp() / sampled.exp(), torch.tensor(3)))
            if unknown:
                setattr(episode, unknown, torch.empty(0))
            to_reference = episode.reference_log_probs[episode.action_mask] - log_probs
            kl = (log_probs - old).exp() * (to_reference.exp() - 1 - to_reference)
            losses = 0.25 * kl + plain_token_losses(loss_type, log_probs, old, advantage, *LOSSES[loss_type])
            terms.append(torch.empty(0) if masks and episode.is_truncated else weights[-1] * losses)
    expected = plain_mean(loss_type, terms, LIMIT)
    expected.backward()

    model = tiny.load_language_model(model_folder(layout))
    means = our_loss(model, groups, loss_type, groups_per_pass, advantage="grpo", mask_truncated_completions=masks)
    assert means["loss"] == pytest.approx(expected.item(), abs=1e-5)
    assert_same_gradients(model, plain)
    if unknown == "log_probs":
        assert (means["clip_fraction"], means["ratio"]) == pytest.approx((0, 1))
    else:
        assert 0 < means["clip_fraction"] < 1
    assert (torch.cat(weights) == 3).any() == (unknown != "sampling_log_probs")


@pytest.mark.parametrize("loss_type", LOSSES)
def test_a_critics_advantages_reach_each_action_and_leave_out_masked_and_unscored_episodes(
    loss_type, model_folder, monkeypatch
):
    monkeypatch.setattr(heads, "rows_per_chunk", lambda _: 8)
    plain = transformers.AutoModelForCausalLM.from_pretrained(model_folder("llama"))
    groups, _ = groups_with_holes(plain, 1)
    episodes = [episode for group in groups for episode in group]
    episodes[0].score = torch.tensor(torch.nan)
    for episode in episodes:
        episode.values, episode.sampling_log_probs = torch.randn(len(episode.answer)), torch.empty(0)
    kept = [episode for episode in episodes[1:] if not episode.is_truncated]
    errors = [
        plain_gae(e.score, (e.log_probs - e.reference_log_probs)[e.action_mask], e.values[e.action_mask], 0.25, 1, 0.95)
        for e in kept
    ]
    terms = [torch.empty(0)] * (len(episodes) - len(kept))
    for episode, advantages in zip(kept, plain_whitened(torch.cat(errors)).split(list(map(len, errors))), strict=True):
        log_probs, old = plain_log_probs(plain, episode, TEMPERATURE), episode.log_probs[episode.action_mask]
        terms.append(plain_token_losses(loss_type, log_probs, old, advantages, *LOSSES[loss_type]))
    plain_mean(loss_type, terms, LIMIT).backward()
    model = tiny.load_language_model(model_folder("llama"))
    our_loss(model, groups, loss_type, 2, mask_truncated_completions=True, lam=0.95)
    assert_same_gradients(model, plain)

    critic = ValueObjective(PPOConfig(mask_truncated_completions=True, lam=0.95), 0, 0.25)
    values = torch.cat([episode.values[episode.action_mask] for episode in episodes]).requires_grad_()
    loss = critic.sums(lambda _: values, groups)["loss"] / sum(map(critic.count, groups))
    assert_close(loss, 0.5 * torch.cat(errors).square().mean())
    assert torch.autograd.grad(loss, values)[0].count_nonzero() == len(torch.cat(errors))


def test_only_the_positions_before_actions_are_computed():
    episode = Episode(torch.tensor([5, 6]), torch.arange(10, 16), torch.tensor([0, 1, 0, 0, 1, 0]).bool())
    batch = EpisodeBatch([[episode]])
    assert batch.packed().input_ids.tolist() == [5, 6, 10, 11, 12, 13]
    assert (batch.packed().wanted.tolist(), batch.actions().tolist()) == ([2, 5], [11, 14])
    assert batch.spread(torch.tensor([1.0, 2.0])).tolist() == [[0, 1, 0, 0, 2, 0]]
    assert as_episodes(as_tensors({0: episode}), 1)[0].actions.tolist() == [11, 14]


@pytest.mark.parametrize("mask", [[False, False], [True], [1, 0]])
def test_a_mask_that_cannot_be_meant_is_refused(mask):
    with pytest.raises(ValueError, match="action"):
        Episode(torch.tensor([5]), torch.tensor([6, 7]), torch.tensor(mask))


def two_answers():
    def episode(log_probs, score):
        log_probs = torch.tensor(log_probs)
        known = {"log_probs": log_probs, "reference_log_probs": torch.full_like(log_probs, -2)}
        return Episode(torch.tensor([5]), torch.arange(len(log_probs)), **known, score=torch.tensor(score))

    return [episode([-1.0, -1.0], 3.0), episode([-2.0], 1.0)]  # KLs of 2 and 0


def test_rloo_takes_the_kl_off_the_reward():
    group = two_answers()
    set_advantages([group], PPOConfig(advantage="rloo", samples_per_prompt=2), 0, 0.25)
    assert [episode.advantages.tolist() for episode in group] == [[1.5, 1.5], [-1.5]]


def test_grpo_has_the_kl_in_its_loss_with_the_gradient_of_the_log_ratio():
    config = PPOConfig(advantage="grpo", samples_per_prompt=2)
    log_probs = torch.tensor([-1.0, -1, -2], requires_grad=True)
    rows = [two_answers()]
    set_advantages(rows, config, 0, 0.25)
    sums = PolicyObjective(config, 0.25, CPU).sums(
        lambda *given, support: HeadOutput.of(log_probs, log_probs, given[-1]), rows
    )
    sums["loss"].backward()
    advantage = 0.5**0.5
    assert log_probs.grad.tolist() == pytest.approx([0.25 - advantage, 0.25 - advantage, advantage], abs=1e-4)
