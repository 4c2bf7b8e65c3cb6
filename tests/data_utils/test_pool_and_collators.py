import pytest
import torch

from data_utils import DataCollatorReward, DataCollatorRLHF, MiniDataset


def batch(start, rows=3):
    numbers = torch.arange(start, start + rows)
    return {"sequence": numbers[:, None].repeat(1, 4), "reward": numbers}


def rewards(pieces):
    return [piece["reward"].tolist() for piece in pieces]


def test_the_pool_answers_only_when_full_and_then_empties():
    pool = MiniDataset(2, 2)
    assert pool.add(batch(0)) is None
    assert rewards(pool.add(batch(3))) == [[0, 1], [2], [3, 4], [5]]
    assert pool.add(batch(6)) is None
    assert rewards(pool.drain()) == [[6, 7], [8]]
    pool.add(batch(9))
    pool.free()
    assert pool.drain() == []


def test_each_epoch_mixes_rows_across_batches_and_keeps_their_columns_together():
    pool = MiniDataset(4, 3)
    pieces = [pool.add(batch(start)) for start in (0, 3, 6, 9)][-1]
    epochs = [pool.reshuffle(pieces, (1, epoch)) for epoch in range(4)]
    assert len({frozenset(map(frozenset, rewards(epoch))) for epoch in (pieces, *epochs)}) == 5
    assert rewards(pool.reshuffle(pieces, (1, 0))) == rewards(epochs[0])
    for epoch in epochs:
        assert sorted(row for piece in rewards(epoch) for row in piece) == list(range(12))
        assert all(piece["sequence"][:, 0].equal(piece["reward"]) for piece in epoch)


def test_tensors_tuples_and_records_are_batches_too():
    numbers = torch.arange(3)
    assert [piece.tolist() for piece in MiniDataset(1, 2).add(numbers)] == [[0, 1], [2]]
    assert [column.tolist() for column in MiniDataset(1, 2).add((numbers, -numbers))[0]] == [[0, 1], [0, -1]]
    assert MiniDataset(1, 2).add(["a", "b", "c"]) == [["a", "b"], ["c"]]
    with pytest.raises(ValueError, match="equal row counts"):
        MiniDataset(1, 2).add({"a": numbers, "b": numbers[:2]})


def test_the_short_form_joins_batches_or_single_experiences():
    pool = MiniDataset(batch_size=2)
    assert pool.add_experience(batch(0)) is None
    joined = pool.add_experience(batch(3))
    assert (joined["sequence"].shape, joined["reward"].tolist(), len(pool)) == ((6, 4), list(range(6)), 0)
    for reward, length in ((0.5, 3), (1.5, 2)):
        joined = pool.add_experience({"sequence": torch.arange(4), "values": torch.ones(length), "reward": reward})
    assert (joined["sequence"].shape, joined["reward"].tolist()) == ((2, 4), [0.5, 1.5])
    assert [len(values) for values in joined["values"]] == [3, 2]
    assert MiniDataset(1).add_experience((torch.ones(3), torch.ones(3)))[0].shape == (1, 3)


def test_collators_mask_by_length_where_pad_is_eos(tokenizer_of, encode):
    tokenizer = tokenizer_of("gpt2")
    rows = [
        {"prompt": "red", "chosen": "cat", "rejected": "dog dog"},
        {"prompt": "blue sky", "chosen": "a", "rejected": "b"},
    ]
    pairs, prompts = list(encode(rows, tokenizer, 2)), list(encode(rows, tokenizer, 3))
    padded = DataCollatorReward()(pairs)
    real = [ids[mask.bool()].tolist() for ids, mask in zip(*padded.values(), strict=True)]
    assert real == [pair[side].tolist() for side in ("chosen", "rejected") for pair in pairs]
    left = DataCollatorRLHF(30, 1)(prompts)
    padding = 30 - len(prompts[0]["prompt"])
    assert left["prompt"][0].tolist() == [tokenizer.pad_token_id] * padding + prompts[0]["prompt"].tolist()
    assert left["prompt_att_mask"][0].tolist() == [0] * padding + [1] * (30 - padding)
    with pytest.raises(ValueError, match="max_token_len=2"):
        DataCollatorRLHF(2, 1)(prompts)
