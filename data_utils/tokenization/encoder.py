"""Rendered text -> ids. A prompt is tokenised alone, as it is when it is served, and an answer as its continuation."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import chain

from tokenizers import AddedToken, Encoding, Tokenizer

from data_utils.errors import DataError
from data_utils.tokenization.chat_format import ChatFormat
from data_utils.tokenization.control_tokens import pattern_of
from data_utils.tokenization.prompts import Span

_CONTEXT_CHARACTERS = 32
_NEUTRAL = "\ue000"  # a character that joins no other in a token


class Tokenized:
    """A text's ids. `offset` gives one token's characters, as fetching all would cost several times the ids."""

    def __init__(self, ids: list[int], offset: Callable[[int], Span]) -> None:
        self.ids = ids
        self.offset = offset

    def position(self, character: int) -> int:
        """Of the token that holds a character."""
        return bisect_right(range(len(self.ids)), character, key=lambda at: self.offset(at)[1])

    def positions(self, span: Span) -> Span:
        """Of the tokens that hold these characters."""
        return self.position(span[0]), bisect_left(range(len(self.ids)), span[1], key=lambda at: self.offset(at)[0])

    def up_to_cue(self, end: int) -> list[int] | None:
        """The ids before a character that follows the same cue as the text's end; None if they end otherwise there."""
        position = self.position(end)
        is_clean = self.ids[position - 1] == self.ids[-1] and self.offset(position - 1)[1] <= end
        return self.ids[:position] if is_clean else None


class Encoder:
    """Several threads may share one. It adds no BOS, which the template has written if the model wants one."""

    def __init__(self, chat_format: ChatFormat, stand_ins: Mapping[str, str] | None = None) -> None:
        self._format = chat_format
        self._backend = self._own_backend()
        stand_ins = stand_ins or chat_format.control.stand_ins
        self._backend.add_tokens([AddedToken(text, normalized=False) for text in stand_ins.values()])
        self._spelled_tokens = {
            self._backend.encode(text, add_special_tokens=False).ids[0]: token for token, text in stand_ins.items()
        }
        self._spellings: dict[int, list[int]] = {}
        # Only ids from here on need a second look.
        self._unusual = min([*self._spelled_tokens, chat_format.embedded])

    def __call__(self, texts: list[str]) -> list[Tokenized]:
        return [self._tokenized(each) for each in self._backend.encode_batch(texts, add_special_tokens=False)]

    def without_offsets(self, texts: list[str]) -> list[Tokenized]:
        """Quicker where few are asked for an offset: such a text is then tokenised again."""

        def offsets_of(text: str) -> Callable[[int], Span]:
            again: list[Tokenized] = []

            def offset(position: int) -> Span:
                if not again:
                    again.extend(self([text]))
                return again[0].offset(position)

            return offset

        return [Tokenized(ids, offsets_of(text)) for ids, text in zip(self.ids(texts), texts, strict=True)]

    def ids(self, texts: list[str]) -> list[list[int]]:
        """That needs no offsets, which makes it quicker."""
        return [self._tokenized(each).ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def lengths(self, texts: list[str]) -> list[int]:
        """How many tokens each text has."""
        return [len(encoding) for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def continuations(self, prompts: Sequence[str], answers: Sequence[str]) -> list[list[int]]:
        """Each answer's ids after its prompt's. Of a prompt only the end is needed."""
        cue = self._format.probes.cue
        leads = [cue if cue and prompt.endswith(cue) else prompt[-_CONTEXT_CHARACTERS:] for prompt in prompts]
        found: list[list[int]] = [[] for _ in answers]
        # Where a token would span the seam, the answer follows a neutral text: alone, it might get a leading space.
        for fallback in (None, _NEUTRAL, ""):
            places = [place for place, ids in enumerate(found) if not ids]
            if not places:
                break
            own = [leads[place] if fallback is None else fallback for place in places]
            distinct = list(set(own))
            encoded = self.ids([*distinct, *(lead + answers[place] for lead, place in zip(own, places, strict=True))])
            before = dict(zip(distinct, encoded, strict=False))
            for place, lead, ids in zip(places, own, encoded[len(distinct) :], strict=True):
                if ids[: len(before[lead])] == before[lead]:
                    found[place] = ids[len(before[lead]) :]
        stop = self._format.stop_token
        for place, answer in enumerate(answers):
            # Older SentencePiece tokenizers know their EOS only after a space, and would spell it out.
            if answer.endswith(stop) and found[place][-1] != self._format.stop_id:
                (words,) = self.continuations([prompts[place]], [answer.removesuffix(stop)])
                found[place] = [*words, self._format.stop_id]
        return found

    def piece_by_piece(self, text: str, known: dict[str, list[int]]) -> list[int]:
        """For texts that have much in common: what lies between two role markers is tokenised once, into `known`."""
        pieces = self._before_markers.split(text)
        if new := [piece for piece in set(pieces) if piece not in known]:
            known.update(zip(new, self.ids(new), strict=True))
        return list(chain.from_iterable(map(known.__getitem__, pieces)))

    @cached_property
    def _before_markers(self) -> re.Pattern[str]:
        """A tokenizer cuts a text at its added tokens first, unless they reach into the text before them."""
        added = self._format.tokenizer.added_tokens_decoder.values()
        inside_others = " ".join(token.content[1:] for token in added)
        markers = [
            token.content
            for token in added
            if token.content in self._format.control.markers
            and not (token.lstrip or token.single_word or token.content in inside_others)
            and not (token.normalized and self._backend.normalizer)
        ]
        return re.compile(f"(?={pattern_of(markers).pattern})")

    def _own_backend(self) -> Tokenizer:
        """A copy, since Transformers leaves its last call's padding and truncation on the one it holds."""
        backend = Tokenizer.from_str(self._format.serialized)
        backend.no_padding()
        backend.no_truncation()
        return backend

    def _tokenized(self, encoding: Encoding) -> Tokenized:
        ids = encoding.ids
        if max(ids, default=0) < self._unusual:
            return Tokenized(ids, encoding.token_to_chars)  # type: ignore[arg-type]
        expanded = [self._expanded(token) if token >= self._unusual else [token] for token in ids]
        offsets = [span for span, tokens in zip(encoding.offsets, expanded, strict=True) for _ in tokens]
        return Tokenized(list(chain.from_iterable(expanded)), offsets.__getitem__)

    def _expanded(self, token: int) -> list[int]:
        if token in self._spelled_tokens:
            if token not in self._spellings:
                self._spellings[token] = self._as_plain_text(self._spelled_tokens[token])
            return self._spellings[token]
        if token >= self._format.embedded:
            raise DataError(
                f"The data or the chat template has the token {self._backend.id_to_token(token)}, but the model embeds "
                f"only the first {self._format.embedded}. Call resize_token_embeddings on the model and save it again."
            )
        return [token]

    @cached_property
    def _spelling_backend(self) -> Tokenizer:
        backend = self._own_backend()
        backend.encode_special_tokens = True
        return backend

    def _as_plain_text(self, text: str) -> list[int]:
        def spell(piece: str) -> list[int]:
            # After a line break, SentencePiece puts no space in front of the piece.
            lead = self._spelling_backend.encode("\n", add_special_tokens=False).ids
            whole = self._spelling_backend.encode("\n" + piece, add_special_tokens=False).ids
            return whole[len(lead) :] if whole[: len(lead)] == lead else whole

        ids = spell(text)
        is_still_whole = self._backend.token_to_id(text) in ids
        return [token for character in text for token in spell(character)] if is_still_whole else ids
