"""The actor's objective on episodes whose masks have holes, against plain Transformers and autograd."""

import pytest
import tiny
import torch
import transformers
from plain_rl import plain_log_probs
from torch.testing import assert_close

from training import PPOConfig
from training.models import heads
from training.models.heads import HeadOutput
from training.objectives.policy import PolicyObjective, set_advantages
from training.rollout.episodes import Episode, EpisodeBatch, as_episodes, as_tensors

CPU = torch.device("cpu")
MASKS = [["1100111", "0011"], ["1", "1010100"], ["1" * 20 + "000" + "1" * 25, "010"]]


def groups_with_holes(plain):
    """Off-policy by enough for some ratios to be clipped, and with NaN wherever the mask is off."""
    torch.manual_seed(0)
    groups = []
    for row, masks in enumerate(MASKS):
        groups.append([])
        for text in masks:
            mask = torch.tensor([each == "1" for each in text])
            episode = Episode(tiny.random_ids(4 + row, row), tiny.random_ids(len(mask), 9 + len(mask)), mask)
            now = torch.full(mask.shape, torch.nan).masked_scatter(mask, plain_log_probs(plain, episode, 0.8).detach())
            episode.log_probs, episode.reference_log_probs = now + 0.3 * torch.randn(2, len(mask))
            episode.score = torch.randn(())
            episode.sampling_log_probs = episode.log_probs + torch.linspace(-2, 2, len(mask))  # some are truncated
            groups[-1].append(episode)
    return groups


@pytest.mark.parametrize("unknown", [None, "sampling_log_probs", "log_probs"])
@pytest.mark.parametrize("loss_type", ["dapo", "gspo"])
@pytest.mark.parametrize(
    ("layout", "chunk", "groups_per_pass"), [("llama", 3, 3), ("llama", 8, 1), ("llama", 999, 2), ("bloom", 3, 2)]
)
def test_the_loss_and_its_gradient_are_the_plain_ones_however_they_are_cut(
    unknown, loss_type, layout, chunk, groups_per_pass, model_folder, monkeypatch
):
    monkeypatch.setattr(heads, "rows_per_chunk", lambda _: chunk)
    config = PPOConfig(advantage="grpo", samples_per_prompt=2, temperature=0.8, loss_type=loss_type, cliprange=0.2)
    plain = transformers.AutoModelForCausalLM.from_pretrained(model_folder(layout))
    groups = groups_with_holes(plain)
    terms, weights = [], []
    for group in groups:
        scores = torch.stack([episode.score for episode in group])
        for episode, advantage in zip(group, (scores - scores.mean()) / (scores.std() + 1e-4), strict=True):
            log_probs = plain_log_probs(plain, episode, 0.8)
            old = log_probs.detach() if unknown == "log_probs" else episode.log_probs[episode.action_mask]
            sampled = old if unknown == "sampling_log_probs" else episode.sampling_log_probs[episode.action_mask]
            weights.append(torch.minimum(old.exp() / sampled.exp(), torch.tensor(3)))
            if unknown:
                setattr(episode, unknown, torch.empty(0))
            log_ratio = log_probs - old
            ratio = (log_ratio.mean() if loss_type == "gspo" else log_ratio).exp()
            to_reference = episode.reference_log_probs[episode.action_mask] - log_probs
            kl = log_ratio.exp() * (to_reference.exp() - 1 - to_reference)
            terms.append(
                weights[-1] * (0.25 * kl - torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage))
            )
    expected = torch.stack([each.mean() for each in terms]).mean() if loss_type == "gspo" else torch.cat(terms).mean()
    expected.backward()

    model = tiny.load_language_model(model_folder(layout))
    objective = PolicyObjective(config, 0.25, CPU)
    set_advantages(groups, config, 0, 0.25)
    passes = [objective.sums(model, groups[at : at + groups_per_pass]) for at in range(0, 3, groups_per_pass)]
    found = sum(sums["loss"] for sums in passes) / sum(map(objective.count, groups))
    found.backward()
    assert_close(found, expected)
    gradients = ([each.grad for each in side.parameters()] for side in (model.transformer, plain))
    assert_close(*gradients, atol=1e-5, rtol=1e-4)
    clipped = sum(sums["clip_fraction"] for sums in passes)
    assert clipped == 0 if unknown == "log_probs" else 0 < clipped < len(torch.cat(terms))
    assert (torch.cat(weights) == 3).any() == (unknown != "sampling_log_probs")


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
