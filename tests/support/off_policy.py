"""One pool of episodes, on which our losses are held against the papers' and TRL's."""

import tiny
import torch
from plain_rl import plain_log_probs, plain_logits, plain_nucleus

from training import PPOConfig
from training.algorithms.nucleus import as_nuclei, as_words
from training.objectives.policy import PolicyObjective, set_advantages
from training.rollout.episodes import Episode

MASKS = [["1100111", "0011"], ["1", "1010100"], ["1" * 20 + "000" + "1" * 25, "010"]]
TRUNCATED = ("0011", "1010100")
TEMPERATURE, LIMIT = 0.8, 50
# The lower and the upper clip, which each bind somewhere.
LOSSES = {"grpo": (0.2, 0.2), "dapo": (0.2, 0.28), "dr_grpo": (0.1, 0.3), "gspo": (0.03, 0.04), "cispo": (0.2, 1.3)}


def groups_with_holes(plain, top_p):
    """Off-policy, and NaN wherever the mask is off. Each episode's nuclei, returned too, are not today's model's."""
    torch.manual_seed(0)
    groups, insides = [], []
    for row, masks in enumerate(MASKS):
        groups.append([])
        for text in masks:
            mask = torch.tensor([each == "1" for each in text])
            episode = Episode(tiny.random_ids(4 + row, row), tiny.random_ids(len(mask), 9 + len(mask)), mask)
            inside = None
            if top_p < 1:
                inside = plain_nucleus(3 * torch.randn_like(plain_logits(plain, episode)), top_p)
                episode.nuclei = as_nuclei(as_words(inside.scatter_(1, episode.actions[:, None], True)))
            log_probs = plain_log_probs(plain, episode, TEMPERATURE, inside).detach()
            now = torch.full(mask.shape, torch.nan).masked_scatter(mask, log_probs)
            episode.log_probs, episode.reference_log_probs = now + 0.3 * torch.randn(2, len(mask))
            episode.score = torch.randn(())
            episode.sampling_log_probs = episode.log_probs + torch.linspace(-2, 2, len(mask))  # some weights are capped
            episode.is_truncated = torch.tensor(text in TRUNCATED)
            groups[-1].append(episode)
            insides.append(inside)
    return groups, insides


def our_loss(model, groups, loss_type, groups_per_pass, **settings):
    """The update's means at a KL weight of 0.25. The gradient is left in `model`."""
    settings |= dict(zip(("cliprange", "epsilon_high"), LOSSES[loss_type], strict=True))
    config = PPOConfig(
        loss_type=loss_type, samples_per_prompt=2, temperature=TEMPERATURE, max_answer_seq_len=LIMIT, **settings
    )
    objective = PolicyObjective(config, 0.25, torch.device("cpu"))
    set_advantages(groups, config, 0, 0.25)
    passes = [objective.sums(model, groups[at : at + groups_per_pass]) for at in range(0, 3, groups_per_pass)]
    means = {name: sum(sums[name] for sums in passes) / sum(map(objective.count, groups)) for name in passes[0]}
    means["loss"].backward()
    return objective.per_action({name: mean.item() for name, mean in means.items()}, groups)
