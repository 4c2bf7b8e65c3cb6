"""PPO's arithmetic, one action at a time, as the papers state it."""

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


def plain_log_probs(model, episode, temperature=1.0):
    logits = at_actions(model(torch.cat([episode.prompt, episode.answer])[None]).logits[0], episode)
    return torch.distributions.Categorical(logits=logits / temperature).log_prob(episode.answer[episode.action_mask])


def plain_values(model, episode):
    hidden = model.base_model(torch.cat([episode.prompt, episode.answer])[None]).last_hidden_state[0]
    return at_actions(model.score(hidden)[:, 0], episode)
