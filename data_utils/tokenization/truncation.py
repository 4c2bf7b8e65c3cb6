"""Examples -> rows of ids: truncates each to the length limit, marks the tokens in the loss, and counts what is lost.

There is one tokenizer for each type of data set: language modelling, preference and prompt-only.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from operator import ne
from typing import NamedTuple

from data_utils.examples.conversation import Dialogue, Example, Turn
from data_utils.tokenization.chat_format import ChatFormat, DialogueTokenizer, Rendered, Tokenized, UnrenderableError

Row = dict[str, list[int]]
TRAIN_ON = ("assistant", "last_answer", "all")
_MEASURED_CHARACTERS = 200_000
_NO_ROOM = "no room for the answer within --max_seq_len"


@dataclass
class TokenizedRows:
    """A batch's rows, and what became of its examples."""

    rows: list[tuple[int, Row]] = field(default_factory=list)  # each with the index of its example
    dropped: Counter[str] = field(default_factory=Counter)  # by reason
    cut: Counter[str] = field(default_factory=Counter)
    cut_examples: int = 0
    uncut_lengths: list[int] = field(default_factory=list)  # of the examples that reached the tokenizer


class _Fitted(NamedTuple):
    prompt: Dialogue  # less the turns that had to go
    sequences: list[Tokenized]  # one for each answer, or the prompt alone


class _DropError(Exception):
    """The row cannot be used. The message is the reason under which it is counted."""


class RowTokenizer(ABC):
    """What is too long first loses its oldest turns. It holds no counts, so that several threads can share it."""

    _overflow = "end of answer removed"  # what happens to a row that is then still too long

    def __init__(self, chat_format: ChatFormat, max_length: int) -> None:
        self._chat_format = chat_format
        self._tokenize = DialogueTokenizer(chat_format)
        self._max_length = max_length

    def __call__(self, examples: Sequence[Example]) -> TokenizedRows:
        result = TokenizedRows()
        for index, fitted in sorted(self._without_old_turns(examples, result).items()):
            try:
                rows = self._rows(fitted)
            except _DropError as reason:
                result.dropped[str(reason)] += 1
                continue
            result.rows += [(index, row) for row in rows]
            if examples[index].text is not None:
                result.cut.update(["plain text divided into several rows, nothing lost"] if len(rows) > 1 else [])
                continue
            lost_turns = len(fitted.prompt) < len(examples[index].prompt)
            overflows = len(_longest(fitted.sequences).ids) > self._max_length
            if lost_turns or overflows:
                result.cut.update(compress(("oldest turns removed", self._overflow), (lost_turns, overflows)))
                result.cut_examples += 1
        return result

    def answer_lengths(self, examples: Sequence[Example]) -> list[int]:
        """The tokens of their chosen answers, each with its stop token."""
        answers = [text[:_MEASURED_CHARACTERS] for example in examples if (text := example.chosen_text)]
        return [length + 1 for length in self._tokenize.lengths(answers)]

    def _answers(self, example: Example) -> Sequence[Turn | None]:
        """What follows the prompt in each of the example's sequences; None for the generation prompt."""
        return [None]

    @abstractmethod
    def _rows(self, fitted: _Fitted) -> list[Row]:
        """The example's rows, each within the limit."""

    def _render(self, example: Example, prompt: Dialogue) -> list[Rendered]:
        if example.text is not None:
            raise _DropError("plain text has no prompt")
        if not any(turn.content.strip() for turn in example.prompt):
            raise _DropError("empty prompt")
        answers = self._answers(example)
        for turn in (*prompt, *answers):
            if turn and (turn.reasoning or turn.tool_calls):
                raise _DropError("reasoning and tool calls cannot be trained on")
        render = self._chat_format.render
        return [render(prompt, answer.content if answer else None, example.tools) for answer in answers]

    def _without_old_turns(self, examples: Sequence[Example], result: TokenizedRows) -> dict[int, _Fitted]:
        """Tokenises in batches; what is too long loses its oldest turns, and goes round again if it must."""
        fitted: dict[int, _Fitted] = {}
        pending = {index: example.prompt for index, example in enumerate(examples)}
        while pending:
            rendered = {}
            for index, prompt in pending.items():
                try:
                    rendered[index] = self._render(examples[index], prompt)
                except _DropError as reason:
                    result.dropped[str(reason)] += 1
                except UnrenderableError as error:
                    result.dropped[f"refused by the chat template: {str(error)[:100]}"] += 1
            again = {}
            for index, sequences in zip(rendered, self._tokenize.groups(list(rendered.values())), strict=True):
                prompt = pending[index]
                longest = _longest(sequences)
                if prompt is examples[index].prompt:
                    result.uncut_lengths.append(len(longest.ids))
                removed = self._turns_to_remove(prompt, longest) if len(longest.ids) > self._max_length else None
                if removed:
                    prompt = tuple(turn for at, turn in enumerate(prompt) if at not in removed or turn.role == "system")
                    sequences = self._spliced(examples[index], prompt, sequences, removed)
                if sequences:
                    fitted[index] = _Fitted(prompt, sequences)
                else:
                    again[index] = prompt
            pending = again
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


class LanguageModelingTokenizer(RowTokenizer):
    """Rows of `input_ids` and `label_spans`: the start and the end of each run of tokens that is in the loss."""

    def __init__(self, chat_format: ChatFormat, max_length: int, train_on: str = "assistant") -> None:
        super().__init__(chat_format, max_length)
        self._train_on = train_on

    def __call__(self, examples: Sequence[Example]) -> TokenizedRows:
        result = super().__call__([_up_to_last_answer(each) if each.unanswered else each for each in examples])
        result.cut += Counter({"unanswered last turn removed": sum(each.unanswered for each in examples)})
        return result

    def _answers(self, example: Example) -> Sequence[Turn | None]:
        return [_chosen(example)]

    def _render(self, example: Example, prompt: Dialogue) -> list[Rendered]:
        if example.text is None:
            return super()._render(example, prompt)
        if not example.text.strip():
            raise _DropError("empty text")
        whole = [(0, len(example.text))]
        return [Rendered(example.text, whole, whole)]

    def _rows(self, fitted: _Fitted) -> list[Row]:
        (sequence,) = fitted.sequences
        if not fitted.prompt:
            return list(self._text_rows(sequence.ids))
        answer_start = sequence.turn_start(-1)
        if answer_start >= self._max_length:
            raise _DropError(_NO_ROOM)
        # A cut answer gets no stop token: that would teach the model to stop in mid-sentence.
        ids = sequence.ids[: self._max_length]

        def earlier_answers(wanted: bool) -> Iterator[int]:
            for index, turn in enumerate(fitted.prompt):
                if turn.role == "assistant" and turn.wanted == wanted:
                    yield from sequence.turn(index)

        if self._train_on == "all":
            spans = [0, *earlier_answers(wanted=False), len(ids)]  # the unwanted ones are the gaps
        elif self._train_on == "assistant":
            spans = [*earlier_answers(wanted=True), answer_start, len(ids)]
        else:
            spans = [answer_start, len(ids)]
        return [{"input_ids": ids, "label_spans": spans}]

    def _text_rows(self, ids: list[int]) -> Iterator[Row]:
        """Each piece starts with the last token of the one before, so every token is predicted once."""
        ids = self._chat_format.text_opening + ids + self._chat_format.text_closing
        for start in range(0, len(ids) - 1, self._max_length - 1):
            piece = ids[start : start + self._max_length]
            yield {"input_ids": piece, "label_spans": [0, len(piece)]}


class PreferenceTokenizer(RowTokenizer):
    """Rows of the ids that a pair has `shared`, and of the rest of its `chosen` and of its `rejected` side."""

    def _answers(self, example: Example) -> Sequence[Turn | None]:
        chosen = _chosen(example)
        if example.tied:
            raise _DropError("the scores are tied")
        if not (example.rejected_text or "").strip():
            raise _DropError("no rejected answer")
        if chosen == example.rejected:
            raise _DropError("chosen and rejected are the same")
        return [chosen, example.rejected]

    def _rows(self, fitted: _Fitted) -> list[Row]:
        room = self._max_length - 1
        if any(len(sequence.ids) >= room and sequence.turn_start(-1) >= room for sequence in fitted.sequences):
            raise _DropError(_NO_ROOM)
        # The score is read on the stop token, here as in PPO, so a cut answer keeps it.
        chosen, rejected = (sequence.ids[:-1][:room] + sequence.ids[-1:] for sequence in fitted.sequences)
        if chosen == rejected:
            raise _DropError("chosen and rejected are the same within --max_seq_len")
        most = min(len(chosen), len(rejected)) - 1
        shared = min(most, next(compress(count(), map(ne, chosen, rejected)), most))
        return [{"shared": chosen[:shared], "chosen": chosen[shared:], "rejected": rejected[shared:]}]


class PromptTokenizer(RowTokenizer):
    """Rows of a `prompt`, up to and with the generation prompt."""

    _overflow = "start of the last turn removed"

    def _rows(self, fitted: _Fitted) -> list[Row]:
        (sequence,) = fitted.sequences
        ids = sequence.ids
        if (excess := len(ids) - self._max_length) <= 0:
            return [{"prompt": ids}]
        start, end = sequence.turn(-1)
        if excess >= end - start:
            raise _DropError("no room for the question within --max_prompt_seq_len")
        return [{"prompt": ids[:start] + ids[start + excess :]}]


def _chosen(example: Example) -> Turn:
    chosen = example.chosen
    if chosen is None or not (chosen.content.strip() or chosen.tool_calls):
        raise _DropError("no chosen answer")
    if not chosen.wanted:
        raise _DropError("the answer is marked as unwanted")
    return chosen


def _up_to_last_answer(example: Example) -> Example:
    last = max(index for index, turn in enumerate(example.prompt) if turn.role == "assistant")
    return example._replace(prompt=example.prompt[:last], chosen=example.prompt[last])


def _longest(sequences: Sequence[Tokenized]) -> Tokenized:
    return sequences[0] if len(sequences[0].ids) >= len(sequences[-1].ids) else sequences[-1]
