"""PPO's arithmetic, one action at a time, as the papers state it."""

import itertools

import torch

from training.algorithms.advantages import AdvantageInputs


def advantage_inputs(scores, mask, **given):
    zeros = torch.zeros(mask.shape)
    defaults = {"log_ratios": zeros, "values": zeros, "group_size": 1, "reward_baseline": 0, "kl_coef": 0}
    defaults |= {"cliprange_reward": None, "gamma": 1, "lam": 1}
    return AdvantageInputs(scores=torch.as_tensor(scores), mask=mask, **defaults | given)


def plain_gae(score, log_ratios, values, kl_coef, gamma, lam):
    """The advantages of one episode, from its actions' figures alone."""
    rewards = [-kl_coef * float(each) for each in log_ratios]
    rewards[-1] += float(score)
    values = [*map(float, values), 0.0]
    errors = [reward + gamma * values[at + 1] - values[at] for at, reward in enumerate(rewards)]
    return torch.tensor(
        [sum((gamma * lam) ** ahead * each for ahead, each in enumerate(errors[at:])) for at in range(len(errors))]
    )


def plain_whitened(advantages):
    return (advantages - advantages.mean()) / (advantages.var(correction=0) + 1e-8).sqrt()


def at_actions(outputs, episode):
    """The rows of a plain pass over the prompt and the answer at which the actions were chosen."""
    return outputs[len(episode.prompt) - 1 : -1][episode.action_mask]


def plain_logits(model, episode, temperature=1.0):
    return at_actions(model(torch.cat([episode.prompt, episode.answer])[None]).logits[0], episode) / temperature


def plain_log_probs(model, episode, temperature=1.0, inside=None):
    logits = plain_logits(model, episode, temperature)
    logits = logits if inside is None else logits.where(inside, -torch.inf)
    return torch.distributions.Categorical(logits=logits).log_prob(episode.answer[episode.action_mask])


def plain_nucleus(logits, top_p):
    """True on the fewest tokens that have `top_p` of each row's probability."""
    inside = torch.zeros(logits.shape, dtype=torch.bool)
    for row, shares in zip(inside, logits.double().softmax(dim=1).tolist(), strict=True):
        order = sorted(range(len(shares)), key=shares.__getitem__, reverse=True)
        sums = itertools.accumulate(shares[token] for token in order)
        row[order[: next(count for count, total in enumerate(sums, start=1) if total >= top_p)]] = True
    return inside


def plain_token_losses(name, log_probs, old, advantage, low, high):
    """Of one episode's actions. The papers maximise, so the sign is turned."""
    ratio = log_probs.exp() / old.exp()
    if name == "cispo":  # MiniMax-M1, with no lower bound
        return -torch.minimum(ratio, torch.tensor(high)).detach() * advantage * log_probs
    if name == "gspo":
        of_episode = ratio.double().prod().pow(1 / len(ratio)).float()
        is_by_token = advantage.dim() > 0
        ratio = of_episode.detach() * ratio / ratio.detach() if is_by_token else of_episode.expand_as(ratio)
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def plain_mean(name, losses, limit):
    """`losses` has those of each episode's actions: none for one that is masked."""
    if name in ("grpo", "gspo"):
        return sum(each.mean() for each in losses if len(each)) / len(losses)
    return torch.cat(losses).sum() / (len(losses) * limit if name == "dr_grpo" else sum(map(len, losses)))


def plain_values(model, episode):
    hidden = model.base_model(torch.cat([episode.prompt, episode.answer])[None]).last_hidden_state[0]
    return at_actions(model.score(hidden)[:, 0], episode)
