"""Makes each phase's rows: fits examples into the length limit, and counts what that costs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from operator import ne
from typing import Any, NamedTuple

from data_utils.examples.conversation import Dialogue, Example
from data_utils.phases.splits import Phase
from data_utils.tokenization.chat_format import ChatFormat, Rendered, UnrenderableError
from data_utils.tokenization.tokenizing import DialogueTokenizer, Tokenized

Row = dict[str, Any]
TRAIN_ON = ("assistant", "last_answer", "all")
_MEASURED_CHARACTERS = 200_000
_NO_ROOM = "no room for the answer within --max_seq_len"


@dataclass
class Encoded:
    """A batch's rows, and what became of its examples."""

    rows: list[tuple[int, Row]] = field(default_factory=list)  # each with the index of its example
    dropped: Counter[str] = field(default_factory=Counter)
    cut: Counter[str] = field(default_factory=Counter)
    cut_examples: int = 0
    uncut_lengths: list[int] = field(default_factory=list)  # of the examples that reached the tokenizer


class _Fitted(NamedTuple):
    prompt: Dialogue
    sequences: list[Tokenized]  # one per answer; for PPO, the prompt alone


class _DropError(Exception):
    """The row cannot be used. The message is the reason under which it is counted."""


def _up_to_last_answer(example: Example) -> Example:
    last = max(index for index, turn in enumerate(example.prompt) if turn.role == "assistant")
    return Example(example.prompt[:last], example.prompt[last].content)


class PhaseEncoder:
    """Holds no counts, so that several threads can share it."""

    def __init__(self, chat_format: ChatFormat, phase: Phase, max_length: int, train_on: str = "assistant") -> None:
        self._chat_format, self._tokenize = chat_format, DialogueTokenizer(chat_format)
        self.phase, self._max_length, self._train_on = phase, max_length, train_on

    def encode(self, examples: Sequence[Example]) -> Encoded:
        make_row = {Phase.SFT: self._sft_row, Phase.REWARD: self._reward_row, Phase.PPO: self._ppo_row}[self.phase]
        overflow = "start of the last turn removed" if self.phase is Phase.PPO else "end of answer removed"
        encoded = Encoded()
        if self.phase is Phase.SFT and (unanswered := sum(example.unanswered for example in examples)):
            encoded.cut["unanswered last turn removed"] = unanswered
            examples = [_up_to_last_answer(example) if example.unanswered else example for example in examples]
        for index, fitted in sorted(self._without_old_turns(examples, encoded).items()):
            if examples[index].text is not None:
                pieces = list(self._text_rows(fitted.sequences[0].ids))
                encoded.rows += [(index, row) for row in pieces]
                encoded.cut.update(["plain text divided into several rows, nothing lost"] if len(pieces) > 1 else [])
                continue
            try:
                encoded.rows.append((index, make_row(fitted)))
            except _DropError as reason:
                encoded.dropped[str(reason)] += 1
                continue
            lost_turns = len(fitted.prompt) < len(examples[index].prompt)
            overflows = self._is_too_long(fitted.sequences)
            if lost_turns or overflows:
                encoded.cut.update(compress(("oldest turns removed", overflow), (lost_turns, overflows)))
                encoded.cut_examples += 1
        return encoded

    def answer_lengths(self, examples: Sequence[Example]) -> list[int]:
        """The tokens of their chosen answers, each with its stop token."""
        answers = [example.chosen[:_MEASURED_CHARACTERS] for example in examples if example.chosen]
        return [len(each.ids) + 1 for each in self._tokenize([Rendered(text, [], []) for text in answers])]

    def _is_too_long(self, sequences: Sequence[Tokenized]) -> bool:
        return len(sequences[0].ids) > self._max_length or len(sequences[-1].ids) > self._max_length

    def _render(self, example: Example, prompt: Dialogue) -> list[Rendered]:
        if example.text is None:
            return [self._chat_format.render(prompt, answer) for answer in self._answers(example)]
        if self.phase is not Phase.SFT:
            raise _DropError("plain text has no prompt")
        if not example.text.strip():
            raise _DropError("empty text")
        whole = [(0, len(example.text))]
        return [Rendered(example.text, whole, whole)]

    def _answers(self, example: Example) -> Sequence[str | None]:
        if not any(turn.content.strip() for turn in example.prompt):
            raise _DropError("empty prompt")
        if self.phase is Phase.PPO:
            return [None]
        if not (example.chosen or "").strip():
            raise _DropError("no chosen answer")
        if self.phase is Phase.SFT:
            return [example.chosen]
        if example.tied:
            raise _DropError("the scores are tied")
        if not (example.rejected or "").strip():
            raise _DropError("no rejected answer")
        if example.chosen == example.rejected:
            raise _DropError("chosen and rejected are the same")
        return [example.chosen, example.rejected]

    def _without_old_turns(self, examples: Sequence[Example], encoded: Encoded) -> dict[int, _Fitted]:
        """Tokenise in batches; what is too long loses its oldest turns, and goes round again if it must."""
        fitted: dict[int, _Fitted] = {}
        pending = {index: example.prompt for index, example in enumerate(examples)}
        while pending:
            rendered = {}
            for index, prompt in pending.items():
                try:
                    rendered[index] = self._render(examples[index], prompt)
                except _DropError as reason:
                    encoded.dropped[str(reason)] += 1
                except UnrenderableError as error:
                    encoded.dropped[f"refused by the chat template: {str(error)[:100]}"] += 1
            prompts, pending = pending, {}
            for index, sequences in zip(rendered, self._tokenize.groups(list(rendered.values())), strict=True):
                prompt = prompts[index]
                longest = sequences[0] if len(sequences[0].ids) >= len(sequences[-1].ids) else sequences[-1]
                if prompt is examples[index].prompt:
                    encoded.uncut_lengths.append(len(longest.ids))
                removed = self._turns_to_remove(prompt, longest) if len(longest.ids) > self._max_length else None
                if removed:
                    prompt = tuple(turn for at, turn in enumerate(prompt) if at not in removed or turn.role == "system")
                    sequences = self._spliced(examples[index], prompt, sequences, removed)
                if sequences:
                    fitted[index] = _Fitted(prompt, sequences)
                else:
                    pending[index] = prompt
        return fitted

    def _turns_to_remove(self, prompt: Dialogue, sequence: Tokenized) -> range | None:
        """As few old exchanges as will do. System turns and the last user turn always stay."""
        starts = [index for index, turn in enumerate(prompt) if turn.role == "user"]
        if not starts:
            return None
        first = next(index for index, turn in enumerate(prompt) if turn.role != "system")
        needed = sequence.turn_start(first) + len(sequence.ids) - self._max_length
        return range(first, next((start for start in starts if sequence.turn_start(start) >= needed), starts[-1]))

    def _spliced(
        self, example: Example, prompt: Dialogue, sequences: list[Tokenized], removed: range
    ) -> list[Tokenized]:
        """The shorter prompt's sequences without tokenising again; none where that is not sure to give the same."""
        try:
            texts = self._render(example, prompt)
        except UnrenderableError:
            return []
        cuts = (old.joined(removed.start, old, removed.stop, text) for old, text in zip(sequences, texts, strict=True))
        spliced = [cut for cut in cuts if cut is not None]
        return spliced if len(spliced) == len(sequences) else []

    def _text_rows(self, ids: list[int]) -> Iterator[Row]:
        """Each piece starts with the last token of the one before, so every token is predicted once."""
        ids = self._chat_format.text_opening + ids + self._chat_format.text_closing
        for start in range(0, len(ids) - 1, self._max_length - 1):
            piece = ids[start : start + self._max_length]
            yield {"input_ids": piece, "label_spans": [0, len(piece)]}

    def _sft_row(self, fitted: _Fitted) -> Row:
        (sequence,) = fitted.sequences
        answer_start = sequence.turn_start(-1)
        if answer_start >= self._max_length:
            raise _DropError(_NO_ROOM)
        # A cut answer gets no stop token: that would teach the model to stop in mid-sentence.
        ids, spans = sequence.ids[: self._max_length], list[int]()
        if self._train_on == "assistant":
            for index, turn in enumerate(fitted.prompt):
                if turn.role == "assistant":
                    spans += sequence.turn(index)
        return {"input_ids": ids, "label_spans": [*spans, 0 if self._train_on == "all" else answer_start, len(ids)]}

    def _reward_row(self, fitted: _Fitted) -> Row:
        room = self._max_length - 1
        if any(len(sequence.ids) >= room and sequence.turn_start(-1) >= room for sequence in fitted.sequences):
            raise _DropError(_NO_ROOM)
        # The score is read on the stop token, here as in PPO, so a cut answer keeps it.
        chosen, rejected = (sequence.ids[:-1][:room] + sequence.ids[-1:] for sequence in fitted.sequences)
        if chosen == rejected:
            raise _DropError("chosen and rejected are the same within --max_seq_len")
        most = min(len(chosen), len(rejected)) - 1
        shared = min(most, next(compress(count(), map(ne, chosen, rejected)), most))
        return {"shared": chosen[:shared], "chosen": chosen[shared:], "rejected": rejected[shared:]}

    def _ppo_row(self, fitted: _Fitted) -> Row:
        (sequence,) = fitted.sequences
        ids = sequence.ids
        if (excess := len(ids) - self._max_length) <= 0:
            return {"prompt": ids}
        start, end = sequence.turn(-1)
        if excess >= end - start:
            raise _DropError("no room for the question within --max_prompt_seq_len")
        return {"prompt": ids[:start] + ids[start + excess :]}
