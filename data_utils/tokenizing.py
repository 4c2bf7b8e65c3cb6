"""Turns rendered dialogues into token ids, keeping track of the turns. Safe to call from several threads."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from operator import itemgetter

from tokenizers import Encoding, Tokenizer

from data_utils.chat_format import ChatFormat, Rendered, Span

_START, _END = itemgetter(0), itemgetter(1)


class Tokenized:
    """Offsets cost more to fetch than ids, and are fetched only for rows that need them."""

    def __init__(self, rendered: Rendered, encoding: Encoding) -> None:
        self.ids: list[int] = encoding.ids
        self._rendered, self._encoding = rendered, encoding
        self._offsets: list[Span] | None = None

    @property
    def offsets(self) -> list[Span]:
        if self._offsets is None:
            self._offsets = self._encoding.offsets
        return self._offsets

    def turn(self, index: int) -> Span:
        """The token positions of a turn."""
        offsets, (start, end) = self.offsets, self._rendered.turns[index]
        return bisect_right(offsets, start, key=_END), bisect_left(offsets, end, key=_START)


class DialogueTokenizer:
    def __init__(self, chat_format: ChatFormat) -> None:
        tokenizer = chat_format.tokenizer
        self._serialized = tokenizer.backend_tokenizer.to_str()
        self._backend = self._own_backend()
        self._control = {
            index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        self._control[chat_format.stop_id] = chat_format.stop_token
        self._control_pattern = re.compile("|".join(map(re.escape, self._control.values())))

    def _own_backend(self) -> Tokenizer:
        """A copy, since Transformers leaves its last call's padding and truncation on the one it holds."""
        backend = Tokenizer.from_str(self._serialized)
        backend.no_padding()
        backend.no_truncation()
        return backend

    @cached_property
    def _spelling_backend(self) -> Tokenizer:
        backend = self._own_backend()
        backend.encode_special_tokens = True
        return backend

    def __call__(self, dialogues: Sequence[Rendered]) -> list[Tokenized]:
        # The template has written BOS already, if the model wants one.
        encodings = self._backend.encode_batch([dialogue.text for dialogue in dialogues], add_special_tokens=False)
        results = [Tokenized(*pair) for pair in zip(dialogues, encodings, strict=True)]
        search = self._control_pattern.search
        for dialogue, result in zip(dialogues, results, strict=True):
            if any(search(dialogue.text, start, end) for start, end in dialogue.contents):
                self._spell_out_control_tokens(dialogue, result.ids, result.offsets)
        return results

    def _spell_out_control_tokens(self, dialogue: Rendered, ids: list[int], offsets: list[Span]) -> None:
        """A control token that a user wrote becomes ordinary tokens, so that it cannot end or forge a turn."""
        new_ids, new_offsets = [], []
        spelled: dict[int, list[int]] = {}
        starts = [start for start, _ in dialogue.contents]
        for token, span in zip(ids, offsets, strict=True):
            tokens = [token]
            if token in self._control:
                start = dialogue.text.find(self._control[token], *span)
                turn = bisect_right(starts, start) - 1
                if turn >= 0 and start < dialogue.contents[turn][1]:
                    tokens = spelled.get(token) or spelled.setdefault(token, self._as_plain_text(token))
            new_ids += tokens
            new_offsets += [span] * len(tokens)
        ids[:], offsets[:] = new_ids, new_offsets

    def _as_plain_text(self, control_id: int) -> list[int]:
        def spell(piece: str) -> list[int]:
            # After a line break, SentencePiece puts no space in front of the piece.
            lead, whole = (
                self._spelling_backend.encode(text, add_special_tokens=False).ids for text in ("\n", "\n" + piece)
            )
            return whole[len(lead) :] if whole[: len(lead)] == lead else whole

        text = self._control[control_id]
        ids = spell(text)
        return [token for character in text for token in spell(character)] if control_id in ids else ids
