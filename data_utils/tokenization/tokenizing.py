"""Turns rendered dialogues into token ids, keeping track of the turns. Safe to call from several threads."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from functools import cached_property

from tokenizers import Encoding, Tokenizer

from data_utils.tokenization.chat_format import ChatFormat, Rendered, Span

_CONTEXT_TOKENS, _CONTEXT_CHARACTERS = 2, 40


class Tokenized:
    """`offset` gives a token's characters. Fetching them all would cost several times what the ids do."""

    def __init__(self, rendered: Rendered, ids: list[int], offset: Callable[[int], Span]) -> None:
        self.ids, self._rendered, self._offset = ids, rendered, offset

    def turn(self, index: int) -> Span:
        """The token positions of a turn."""
        start, end = self._rendered.turns[index]
        return self._token_at(start), bisect_left(range(len(self.ids)), end, key=lambda at: self._offset(at)[0])

    def turn_start(self, index: int) -> int:
        return self._token_at(self._rendered.turns[index][0])

    def joined(self, turn: int, other: "Tokenized", other_turn: int, whole: Rendered) -> "Tokenized | None":
        """The tokens of `whole`: ours up to a turn's start, then the other's from one. None unless the seam is clean.

        It is clean if the texts agree, and the same tokens lead up to it on both sides, ending at the same place.
        """
        end, start = self._rendered.turns[turn][0], other._rendered.turns[other_turn][0]
        left, right = self._token_at(end), other._token_at(start)
        if (
            min(left, right) < _CONTEXT_TOKENS
            or whole.text != self._rendered.text[:end] + other._rendered.text[start:]
            or self.ids[left - _CONTEXT_TOKENS : left] != other.ids[right - _CONTEXT_TOKENS : right]
            or self._offset(left - 1)[1] - end != other._offset(right - 1)[1] - start
        ):
            return None

        def offset(at: int) -> Span:
            if at < left:
                return self._offset(at)
            first, last = other._offset(at - left + right)
            return first + end - start, last + end - start

        return Tokenized(whole, self.ids[:left] + other.ids[right:], offset)

    def _token_at(self, character: int) -> int:
        return bisect_right(range(len(self.ids)), character, key=lambda at: self._offset(at)[1])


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
        search = self._control_pattern.search
        return [
            self._with_control_tokens_spelled(dialogue, encoding)
            if any(search(dialogue.text, start, end) for start, end in dialogue.contents)
            else Tokenized(dialogue, encoding.ids, encoding.token_to_chars)  # type: ignore[arg-type]
            for dialogue, encoding in zip(dialogues, encodings, strict=True)
        ]

    def groups(self, groups: Sequence[Sequence[Rendered]]) -> list[list[Tokenized]]:
        """A group is one prompt with each of its answers. The prompt is tokenised only with the first."""
        pieces = iter(self([piece for first, *others in groups for piece in (first, *map(_answer_alone, others))]))
        results = []
        for _, *others in groups:
            first = next(pieces)
            joined = [first.joined(-1, next(pieces), -1, whole) or self([whole])[0] for whole in others]
            results.append([first, *joined])
        return results

    def _with_control_tokens_spelled(self, dialogue: Rendered, encoding: Encoding) -> Tokenized:
        """A control token that a user wrote becomes ordinary tokens, so that it cannot end or forge a turn."""
        new_ids, new_offsets = [], []
        spelled: dict[int, list[int]] = {}
        starts = [start for start, _ in dialogue.contents]
        for token, span in zip(encoding.ids, encoding.offsets, strict=True):
            tokens = [token]
            if token in self._control:
                start = dialogue.text.find(self._control[token], *span)
                turn = bisect_right(starts, start) - 1
                if turn >= 0 and start < dialogue.contents[turn][1]:
                    tokens = spelled.get(token) or spelled.setdefault(token, self._as_plain_text(token))
            new_ids += tokens
            new_offsets += [span] * len(tokens)
        return Tokenized(dialogue, new_ids, new_offsets.__getitem__)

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


def _answer_alone(dialogue: Rendered) -> Rendered:
    """The last turn, after enough of what precedes it for its tokens to be the same."""
    cut = max(dialogue.turns[-1][0] - _CONTEXT_CHARACTERS, 0)
    contents = [(max(start - cut, 0), end - cut) for start, end in dialogue.contents if end > cut]
    start, end = dialogue.turns[-1]
    return Rendered(dialogue.text[cut:], contents, [(start - cut, end - cut)])
