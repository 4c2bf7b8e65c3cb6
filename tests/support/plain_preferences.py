"""The preference losses as their papers write them, on a plain Transformers model, one answer at a time."""

import torch


def token_log_probs(model, prompt, answer):
    logits = model(torch.cat([prompt, answer])[None]).logits[0, len(prompt) - 1 : -1].double()
    return logits.log_softmax(-1)[range(len(answer)), answer]


def pair_loss(name, model, reference, prompt, answers, beta, gamma):
    won, lost = (token_log_probs(model, prompt, answer) for answer in answers)
    won_before, lost_before = (token_log_probs(reference, prompt, answer).detach() for answer in answers)
    if name == "sigmoid":
        return -(beta * (won - won_before).sum() - beta * (lost - lost_before).sum()).sigmoid().log()
    if name == "ipo":
        return ((won - won_before).mean() - (lost - lost_before).mean() - 1 / (2 * beta)) ** 2
    if name == "simpo":
        return -(beta / len(won) * won.sum() - beta / len(lost) * lost.sum() - gamma).sigmoid().log()
    odds_won, odds_lost = (each.mean().exp() / (1 - each.mean().exp()) for each in (won, lost))
    return -won.mean() - beta * (odds_won / odds_lost).log().sigmoid().log()


def kto_loss(model, reference, rows, beta, weights):
    """The mean of the paper's λ - v, and its z0. Each prompt is mismatched with the answer before it."""

    def reward(prompt, answer):
        return (token_log_probs(model, prompt, answer) - token_log_probs(reference, prompt, answer).detach()).sum()

    estimates = [reward(row["prompt"], rows[at - 1]["answer"]).item() for at, row in enumerate(rows)]
    z0 = max(0, sum(estimates) / len(rows))
    total = 0
    for row in rows:
        found = reward(row["prompt"], row["answer"])
        weight, lead = (weights[0], found - z0) if row["label"] else (weights[1], z0 - found)
        total += weight - weight * (beta * lead).sigmoid()
    return total / len(rows), z0
