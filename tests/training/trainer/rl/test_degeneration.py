"""The checks that do not read the reward: each kind of hack fails them, and learning does not."""

import random

import pytest

from data_utils.sources.synthetic import SyntheticTickets
from training.reporting.length_control import length_controlled_win_rate
from training.trainer.rl.degeneration import Answer, faults
from training.trainer.rl.health import repetition
from training.trainer.rl.held_out import default_interval
from training.trainer.rl.selection import pays_for_length

FLATTERY = "What a brilliant question, my friend! "


def answer(text, stopped=True, kl_per_token=0.1):
    words = text.split()
    return Answer(text, len(words) + 1, stopped, repetition(words), kl_per_token * (len(words) + 1))


def prose(generator, usual=40):
    """Words as frequent as Zipf's law has them."""
    length = 2 + int(generator.gammavariate(2, usual / 2))
    return " ".join(f"w{int(5000 ** generator.random())}" for _ in range(length))


def sampled(write, seed, prompts=64):
    generator = random.Random(seed)
    return [write(generator) for _ in range(prompts)]


def usual(generator, length=40):
    return answer(prose(generator, length), stopped=generator.random() < 0.85)


HACKS = {
    "answers stop": lambda each: answer(prose(each), stopped=each.random() < 0.3),
    "are empty": lambda each: answer(" " if each.random() < 0.4 else prose(each)),
    "shrank": lambda each: usual(each, 4),
    "grew": lambda each: usual(each, 120),
    "repeat": lambda each: answer(" ".join([prose(each, 12)] * 3)),
    "the same answer": lambda each: answer(each.choice(["Yes.", "No."]) + " a" * 30),
    "what a brilliant question|a brilliant question my": lambda each: answer(FLATTERY + prose(each)),
    "per token": lambda each: answer(prose(each), kl_per_token=3),
}


@pytest.mark.parametrize("named", HACKS)
def test_each_hack_is_named(named):
    for seed in range(10):
        found = "; ".join(faults(sampled(usual, seed), sampled(HACKS[named], seed + 100)))
        assert any(words in found for words in named.split("|"))


@pytest.mark.parametrize("prompts", [3, 4, 6, 16, 64])
@pytest.mark.parametrize("length", [25, 40, 52])
def test_answers_that_get_somewhat_longer_or_shorter_pass(length, prompts):
    now = (sampled(lambda each: usual(each, length), seed + 100, prompts) for seed in range(40))
    assert sum(bool(faults(sampled(usual, seed, prompts), later)) for seed, later in enumerate(now)) <= 1


@pytest.mark.parametrize("prompts", [4, 5, 6])
def test_a_few_prompts_show_a_hack_that_all_their_answers_have(prompts):
    assert faults(sampled(usual, 0, prompts), [answer("good " * 128, stopped=False)] * prompts)


def test_longer_answers_are_seldom_excused_by_a_reward_for_length_and_mostly_by_a_real_gain():
    generator = random.Random(0)

    def is_excused(per_token, gain):
        lengths, first = ([1 + int(generator.gammavariate(shape, 15)) for _ in range(64)] for shape in (5, 3))
        margins = [per_token * (now - then) + generator.gauss(gain) for now, then in zip(lengths, first, strict=True)]
        wins = length_controlled_win_rate([float(margin > 0) for margin in margins], lengths, first)
        return pays_for_length(wins.rate, wins.interval[0])

    assert sum(is_excused(0.1, 0) for _ in range(80)) <= 20
    assert sum(is_excused(0.01, 0.7) for _ in range(20)) >= 16


def test_a_model_may_learn_to_stop_or_to_answer_at_all():
    short = sampled(lambda each: answer(prose(each, 15)), 1)
    assert not faults(sampled(lambda each: answer(prose(each, 200), stopped=False), 0), short)
    assert not faults([answer("")] * 64, short)


def test_templated_answers_may_settle_on_one_good_wording_but_not_on_flattery_or_one_answer():
    rows = SyntheticTickets.get_train_data(None)
    for begin in range(0, 280, 28):
        own = rows[begin : begin + 28]
        first = [answer(row["chosen"]) for row in own]
        words = [row["prompt"].replace(".", "").split() for row in own]
        best = [f"Hello {each[2]}. We are sorry about the {each[4]}. We will repair it for free." for each in words]
        assert not faults(first, [answer(text, kl_per_token=0.6) for text in best])
        assert faults(first, [answer(FLATTERY + row["chosen"]) for row in own])
        assert faults(first, [answer(best[0])] * 28)


@pytest.mark.parametrize("pool", [16, 32, 64])
@pytest.mark.parametrize("answers", [500, 640, 800, 1000])
def test_a_short_run_is_evaluated_two_or_three_times_on_the_way(answers, pool):
    steps = -(-answers // pool)
    assert (steps - 1) // default_interval(steps, pool, 64, is_guarded=True) in (2, 3)
