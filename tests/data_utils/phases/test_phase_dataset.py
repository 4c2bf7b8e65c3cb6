import random
from collections import Counter
from pathlib import Path

import pytest
import tiny

from data_utils import create_prompt_dataset
from data_utils.errors import DataError
from data_utils.phases.phase_dataset import blended_counts, blended_order


def answered(name, count):
    return tiny.write_rows(Path(f"{name}.jsonl"), [{"prompt": f"{name} {n}", "chosen": "cat"} for n in range(count)])


def test_weights_set_the_mix_and_leave_no_row_out(tokenizer_of):
    tokenizer, sources = tokenizer_of("gpt2"), [answered("red", 100), answered("blue", 10)]

    def build(weights):
        arguments = -1, sources[0], "1,0,0", None, 1, 1, tokenizer, 64, None, sources[1:]
        return create_prompt_dataset(*arguments, data_weights=weights)

    (plain, plain_eval), (train, held_out) = build(None), build([3, 1])
    seen = Counter(tokenizer.decode(row["input_ids"]) for row in train)
    assert seen.keys() == {tokenizer.decode(row["input_ids"]) for row in plain}
    assert (len(train), sum(count for text, count in seen.items() if "blue" in text)) == (120, 30)
    assert train.tokens == sum(len(row["input_ids"]) for row in train)
    assert (train.report.was_cached, len(held_out)) == (True, len(plain_eval))
    for weights, message in (([1], "needs 2 numbers"), ([1, 0], "above 0"), ([1e-6, 1], "over 100 times")):
        with pytest.raises(DataError, match=message):
            build(weights)


@pytest.mark.parametrize("seed", range(20))
def test_any_blend_has_its_proportions_and_repeats_rows_evenly(seed):
    generator = random.Random(seed)
    rows = [generator.choice([0, 1, 7, 90]) for _ in range(3)] + [generator.randint(1, 50)]
    weights = [generator.uniform(0.2, 3) for _ in rows]
    counts = blended_counts(rows, weights)
    times = Counter(blended_order(rows, counts, seed).tolist())
    assert sorted(times) == list(range(sum(rows)))
    in_use = sum(weight for weight, count in zip(weights, rows, strict=True) if count)
    for source, (weight, count) in enumerate(zip(weights, rows, strict=True)):
        own = [times[sum(rows[:source]) + row] for row in range(count)]
        if own:
            assert max(own) - min(own) <= 1
            assert abs(sum(own) - sum(counts) * weight / in_use) <= 2
