import random
import re

import datasets
import pytest
import tiny

from data_utils import PromptRawDataset, create_prompt_dataset
from data_utils.batching import epoch_batches
from data_utils.errors import DataError
from data_utils.phases.corpus import Corpus
from data_utils.phases.selection import PhaseSelection
from data_utils.phases.splits import Phase, SplitPlan, parse_split
from data_utils.sources.base import SourceOptions


class Rows(PromptRawDataset):
    def __init__(self, **splits):
        super().__init__()
        self.raw_datasets = {name: [{"prompt": str(number)} for number in rows] for name, rows in splits.items()}


def placed(sources, split, eval_fraction=0.1, seed=1, sft_only=()):
    """The prompts on each side of each phase."""
    corpus = Corpus(sources, sft_only, SourceOptions(seed=seed))
    places = {(phase.label, side): [] for phase in Phase for side in ("train", "eval")}
    for phase in Phase:
        selection = PhaseSelection(corpus, SplitPlan(split), phase, eval_fraction)
        for member in corpus.members(phase):
            for side, sample, *_ in selection.samples(member):
                places[phase.label, side].append(int(sample["prompt"]))
    return places


def test_zero_share_on_1003_rows():
    sizes = [len(rows) for rows in placed([Rows(train=range(1003))], "0,5,5").values()]
    assert sizes == [0, 0, 452, 50, 451, 50]


@pytest.mark.parametrize("seed", range(25))
def test_any_split_at_any_size_is_complete_and_keeps_a_prompt_in_one_place(seed):
    generator = random.Random(seed)
    distinct = generator.choice([1, 2, 3, 7, 50, 333])
    rows = [generator.randrange(distinct) for _ in range(2 * distinct)]
    weights = [generator.choice([0, 0.1, 1, 2, 7]) for _ in range(2)] + [1]
    generator.shuffle(weights)
    sources = [Rows(train=rows[::2]), Rows(train=rows[1::2])]
    places = placed(sources, ",".join(map(str, weights)), generator.choice([0, 0.01, 0.5, 0.99]), seed)
    assert sorted(row for place in places.values() for row in place) == sorted(rows)
    assert sum(len(set(place)) for place in places.values()) == len(set(rows))
    for phase, weight in zip(Phase, weights, strict=True):
        share = set(places[phase.label, "train"] + places[phase.label, "eval"])
        assert abs(len(share) - len(set(rows)) * weight / sum(weights)) <= 2
        if len(set(rows)) >= 3:
            assert bool(places[phase.label, "train"]) == bool(weight)


@pytest.mark.parametrize("seed", range(25))
def test_any_blend_with_eval_splits_and_sft_only_sources_keeps_a_prompt_in_one_place(seed):
    generator = random.Random(seed)

    def source():
        splits = ["train", "test"][: generator.randint(1, 2)]
        return Rows(**{name: generator.choices(range(120), k=generator.randint(0, 60)) for name in splits})

    shared, sft_only = ([source() for _ in range(generator.randint(1, 3))] for _ in range(2))
    places = placed(shared, "2,3,5", 0.2, seed, sft_only)
    prompts = {int(row["prompt"]) for each in shared + sft_only for rows in each.raw_datasets.values() for row in rows}
    assert sorted(row for place in places.values() for row in set(place)) == sorted(prompts)
    own_eval = {int(row["prompt"]) for each in shared for row in each.raw_datasets.get("test", ())}
    assert not own_eval & {row for (_, side), rows in places.items() if side == "train" for row in rows}


def test_the_split_follows_the_seed_and_not_the_row_order():
    forward = placed([Rows(train=range(200))], "2,4,4")
    backward = placed([Rows(train=reversed(range(200)))], "2,4,4")
    assert forward == {place: rows[::-1] for place, rows in backward.items()}
    assert forward != placed([Rows(train=range(200))], "2,4,4", seed=2)


def test_one_prompt_written_two_ways_lands_in_one_place(tmp_path, tokenizer_of):
    rows = [{"prompt": form.format(number)} for number in range(30) for form in ("{}", "\n\nHuman: {}\n\nAssistant:")]
    path, tokenizer = tiny.write_rows(tmp_path / "rows.jsonl.gz", rows), tokenizer_of("gpt2")
    for dataset in create_prompt_dataset(-1, path, "1,1,1", None, 3, 1, tokenizer, 64):
        numbers = [re.search(r"\d+", tokenizer.decode(row["prompt"]))[0] for row in dataset]
        assert numbers
        assert all(numbers.count(number) == 2 for number in numbers)


def test_a_sources_own_eval_split_is_used_and_kept_out_of_training():
    places = placed([Rows(train=range(100), test=range(90, 120))], "1,1,1")
    assert sorted(row for (_, side), rows in places.items() if side == "eval" for row in rows) == list(range(90, 120))
    assert sorted(row for (_, side), rows in places.items() if side == "train" for row in rows) == list(range(90))


def test_sft_only_rows_neither_move_nor_repeat_the_other_phases_prompts():
    alone = placed([Rows(train=range(100))], "2,4,4")
    mixed = placed([Rows(train=range(100))], "2,4,4", sft_only=[Rows(train=range(50, 150))])
    for side in ("train", "eval"):
        assert (mixed["reward", side], mixed["ppo", side]) == (alone["reward", side], alone["ppo", side])
        assert {row for row in mixed["sft", side] if row < 100} == set(alone["sft", side])
    assert set(range(100, 150)) <= set(mixed["sft", "train"] + mixed["sft", "eval"])


def test_a_loader_over_a_datasets_table_feeds_a_phase(tokenizer_of):
    class Questions(PromptRawDataset):
        def __init__(self):
            super().__init__("", 0, -1, "questions")
            table = datasets.Dataset.from_dict({"q": list(tiny.WORDS), "a": ["cat"] * len(tiny.WORDS)})
            self.raw_datasets = datasets.DatasetDict(train=table)

        def get_prompt(self, sample):
            return f" Human: {sample['q']} Assistant:"

        def get_chosen(self, sample):
            return " " + sample["a"]

    tokenizer = tokenizer_of("gpt2")
    train, held_out = create_prompt_dataset(-1, [Questions()], "1,0,0", None, 1, 1, tokenizer, 64)
    texts = {tokenizer.decode(row["input_ids"]) for row in (*train, *held_out)}
    assert texts == {f"\n\nHuman: {word}\n\nAssistant: cat<|endoftext|>" for word in tiny.WORDS}


@pytest.mark.parametrize("split", ["1,2", "a,b,c", "0,0,0", "-1,1,1", "nan,1,1", "1,inf,1", ""])
def test_a_bad_split_is_refused(split):
    with pytest.raises(DataError, match="three shares"):
        parse_split(split)


def test_two_epochs_have_two_orders_of_the_same_rows():
    first, second = ([row for batch in epoch_batches(50, 8, 1, epoch) for row in batch] for epoch in (0, 1))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(50))
