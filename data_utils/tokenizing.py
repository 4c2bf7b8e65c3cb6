"""Turns rendered dialogues into token ids, keeping track of the turns."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from data_utils.chat_format import ChatFormat, Rendered, Span


class Tokenized(NamedTuple):
    ids: list[int]
    turns: list[Span]  # token positions


def tokenize(chat_format: ChatFormat, dialogues: Sequence[Rendered]) -> list[Tokenized]:
    if not dialogues:
        return []
    tokenizer = chat_format.tokenizer
    control_tokens = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    control_tokens[chat_format.stop_id] = chat_format.stop_token
    # The template has written BOS already, if the model wants one.
    encoded = tokenizer(
        [dialogue.text for dialogue in dialogues],
        add_special_tokens=False,
        split_special_tokens=False,
        return_offsets_mapping=True,
        return_attention_mask=False,
        verbose=False,
    )
    results = []
    for dialogue, ids, offsets in zip(dialogues, encoded["input_ids"], encoded["offset_mapping"], strict=True):
        for position in reversed([position for position, token in enumerate(ids) if token in control_tokens]):
            token_text = control_tokens[ids[position]]
            start = dialogue.text.find(token_text, *offsets[position])
            if any(begin <= start < end for begin, end in dialogue.contents):
                plain = _as_plain_text(tokenizer, token_text, ids[position])
                ids[position : position + 1] = plain
                offsets[position : position + 1] = [offsets[position]] * len(plain)
        results.append(Tokenized(ids, [_token_span(offsets, *span) for span in dialogue.turns]))
    return results


def _token_span(offsets: list[Span], start: int, end: int) -> Span:
    return bisect_right(offsets, start, key=itemgetter(1)), bisect_left(offsets, end, key=itemgetter(0))


def _as_plain_text(tokenizer: Any, text: str, control_id: int) -> list[int]:
    """Ordinary tokens that spell a control token which a user wrote, so that it cannot end or forge a turn."""

    def spell(piece: str) -> list[int]:
        # After a line break, SentencePiece puts no space in front of the piece.
        lead, whole = tokenizer(["\n", "\n" + piece], add_special_tokens=False, split_special_tokens=True)["input_ids"]
        return whole[len(lead) :] if whole[: len(lead)] == lead else whole

    ids = spell(text)
    return [token for character in text for token in spell(character)] if control_id in ids else ids
