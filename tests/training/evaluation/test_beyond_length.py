"""How often simulated reward models pass: those that know something nearly always, the others hardly ever."""

import math
import random

import pytest

from training.evaluation.beyond_length import RankedPair, beats_length


def pass_rate(draw, pairs, trials=100):
    generator = random.Random(0)
    return sum(beats_length([draw(generator) for _ in range(pairs)]) for _ in range(trials)) / trials


def labelled(longer_wins, is_right):
    def draw(generator):
        gap = generator.randint(1, 40) * (1 if generator.random() < longer_wins else -1)
        return RankedPair(1 if is_right(generator, gap) else -1, [gap])

    return draw


def by_size_of_gap(generator):
    """Both the labels and the model follow length the more surely the larger the gap is."""
    gap = generator.randint(1, 40)
    wins, picked = (generator.random() < 1 / (1 + math.exp(-gap / 10)) for _ in range(2))
    return RankedPair(1 if wins == picked else -1, [gap if wins else -gap])


def by_characters(generator):
    characters = generator.randint(1, 40)
    return RankedPair(1, [characters // 4 + generator.randint(-2, 2), characters])


WORTHLESS = {
    "random": labelled(0.5, lambda generator, _: generator.random() < 0.5),
    "longer": labelled(1, lambda *_: True),
    "shorter": labelled(0, lambda *_: True),
    "mostly longer": labelled(0.9, lambda generator, gap: (gap > 0) == (generator.random() < 0.95)),
    "swapped": labelled(0.5, lambda generator, _: generator.random() < 0.3),
    "by the size of the gap": by_size_of_gap,
    "by characters": by_characters,
    "constant": lambda generator: RankedPair(0, [generator.randint(-9, 9)]),
}


@pytest.mark.parametrize("pairs", [64, 500])
@pytest.mark.parametrize("name", WORTHLESS)
def test_chance_and_length_hardly_ever_pass(name, pairs):
    assert pass_rate(WORTHLESS[name], pairs) <= 0.06


def test_a_modest_model_passes_and_so_does_a_good_one_where_the_better_answer_is_nearly_always_longer():
    assert pass_rate(labelled(0.55, lambda generator, _: generator.random() < 0.62), 250) >= 0.9
    assert pass_rate(labelled(0.97, lambda generator, _: generator.random() < 0.9), 250) >= 0.9
    assert pass_rate(lambda generator: RankedPair(generator.random() - 0.2, [0]), 64) >= 0.9
