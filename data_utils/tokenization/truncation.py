"""Examples -> rows of ids: truncates each to the length limit, and counts what is lost.

Each type of data set has a tokenizer: preference, unpaired and prompt-only here, and language modelling beside it.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import compress, count, islice
from operator import ne, not_
from typing import Any, NamedTuple

from data_utils.examples.conversation import EMPTY_PROMPT, Example, Turn
from data_utils.tokenization.answers import AnswerRenderer
from data_utils.tokenization.chat_format import ChatFormat
from data_utils.tokenization.encoder import Encoder, Tokenized
from data_utils.tokenization.prompts import Prompt, PromptRenderer
from data_utils.tokenization.templates import NoPlaceError, UnrenderableError

Row = dict[str, Any]
NO_ROOM = "no room for the answer within --max_seq_len"
ANSWER_CUT = "end of answer removed"
_MEASURED_CHARACTERS = 200_000
_CHARACTERS_PER_TOKEN = 3  # only a guess, which decides speed alone


@dataclass
class TokenizedRows:
    """A batch's rows, and what became of its examples."""

    rows: list[tuple[int, Row]] = field(default_factory=list)  # each with the index of its example
    dropped: Counter[str] = field(default_factory=Counter)  # by reason
    cut: Counter[str] = field(default_factory=Counter)
    cut_examples: int = 0
    uncut_lengths: list[int] = field(default_factory=list)  # of the examples that reached the tokenizer
    without_place: dict[int, str] = field(default_factory=dict)  # dropped ones that the template cannot express


class Fitted(NamedTuple):
    """An example's tokens, less the turns that had to go."""

    prompt: Prompt
    context: Tokenized
    answers: list[list[int]]

    @property
    def length(self) -> int:
        """Of its longest sequence."""
        return len(self.context.ids) + max(map(len, self.answers), default=0)


class DropError(Exception):
    """The row cannot be used. The message is the reason under which it is counted."""


class RowTokenizer(ABC):
    """What is too long first loses its oldest turns. It holds no counts, so that several threads can share it."""

    _finds_answers = False  # in its prompts

    def __init__(self, chat_format: ChatFormat, max_length: int) -> None:
        self._format = chat_format
        self._prompt = PromptRenderer(chat_format)
        self._answer = AnswerRenderer(self._prompt)
        self._encoder = Encoder(chat_format)
        self._max_length = max_length

    def __call__(self, examples: Sequence[Example]) -> TokenizedRows:
        result = TokenizedRows()
        self._add(dict(enumerate(examples)), result)
        return result

    def answer_lengths(self, examples: Sequence[Example]) -> list[int]:
        """The tokens of their chosen answers, each with its stop token."""
        answers = [text[:_MEASURED_CHARACTERS] for example in examples if (text := example.chosen_text)]
        return [length + 1 for length in self._encoder.lengths(answers)]

    def _answers(self, example: Example) -> Sequence[Turn]:
        """What follows the prompt in each of the example's sequences."""
        return ()

    @abstractmethod
    def _rows(self, fitted: Fitted, cuts: set[str]) -> list[Row]:
        """The example's rows, each within the limit. It adds to `cuts` what that has cost."""

    def _add(self, examples: dict[int, Example], result: TokenizedRows) -> None:
        for index, fitted in sorted(self._without_old_turns(examples, result).items()):
            cuts = {"oldest turns removed"} if len(fitted.prompt.turns) < len(examples[index].prompt) else set()
            with counting_drops(index, result):
                result.rows += [(index, row) for row in self._rows(fitted, cuts)]
                if cuts:
                    result.cut.update(sorted(cuts))
                    result.cut_examples += 1

    def _without_old_turns(self, examples: dict[int, Example], result: TokenizedRows) -> dict[int, Fitted]:
        """Tokenises in batches; what is too long loses its oldest turns, and goes round again."""
        pending: dict[int, tuple[Prompt, list[str]]] = {}
        for index, example in examples.items():
            with counting_drops(index, result):
                pending[index] = self._rendered(example)
        contexts = self._contexts([prompt for prompt, _ in pending.values()])
        prompts = [prompt.text for prompt, answers in pending.values() for _ in answers]
        ids = iter(self._encoder.continuations(prompts, [text for _, answers in pending.values() for text in answers]))
        fitted = {
            index: Fitted(prompt, context, list(islice(ids, len(answers))))
            for (index, (prompt, answers)), context in zip(pending.items(), contexts, strict=True)
        }
        result.uncut_lengths += [each.length for each in fitted.values()]
        again = list(fitted)
        while again:
            shorter: dict[int, tuple[Prompt, Fitted]] = {}
            for index in again:
                if fitted[index].length > self._max_length and (removed := self._turns_to_remove(fitted[index])):
                    with counting_drops(index, result):
                        longer = fitted.pop(index)
                        shorter[index] = self._without(longer.prompt, removed), longer
            contexts = self._contexts([prompt for prompt, _ in shorter.values()])
            for (index, (prompt, longer)), context in zip(shorter.items(), contexts, strict=True):
                fitted[index] = Fitted(prompt, context, longer.answers)
            again = list(shorter)
        return fitted

    def _contexts(self, prompts: list[Prompt]) -> list[Tokenized]:
        """Offsets are needed to find earlier answers, and to cut a prompt, which a short one is spared."""
        short = self._max_length * _CHARACTERS_PER_TOKEN
        flags = [len(each.text) > short or (self._finds_answers and len(each.turns) > 2) for each in prompts]
        with_offsets = iter(self._encoder([each.text for each in compress(prompts, flags)]))
        others = iter(self._encoder.without_offsets([each.text for each in compress(prompts, map(not_, flags))]))
        return [next(with_offsets if flag else others) for flag in flags]

    def _rendered(self, example: Example) -> tuple[Prompt, list[str]]:
        if example.text is not None:
            raise DropError("plain text has no prompt")
        if self._format.tools:  # an environment may set the task
            example = example._replace(prompt=example.prompt or EMPTY_PROMPT)
        elif not any(turn.content.strip() for turn in example.prompt):
            raise DropError("empty prompt")
        answers = self._answers(example)
        prompt = self._prompt(example)
        return prompt, [self._answer(prompt, answer) for answer in answers]

    def _turns_to_remove(self, fitted: Fitted) -> range | None:
        """As few old exchanges as will do. System turns and the last user turn always stay."""
        turns = fitted.prompt.turns
        first = next((index for index, turn in enumerate(turns) if turn.role != "system"), len(turns))
        starts = [index for index, turn in enumerate(turns) if turn.role == "user" and index > first]
        if not starts:
            return None
        spans = self._prompt.spans(fitted.prompt)
        position = fitted.context.position
        needed = position(spans[first][0]) + fitted.length - self._max_length
        return range(first, next((start for start in starts if position(spans[start][0]) >= needed), starts[-1]))

    def _without(self, prompt: Prompt, removed: range) -> Prompt:
        turns = tuple(turn for at, turn in enumerate(prompt.turns) if at not in removed or turn.role == "system")
        return self._prompt.of_escaped(turns, prompt.tools, prompt.is_prefilled)

    def _chosen(self, example: Example) -> Turn:
        chosen = example.chosen
        if chosen is None or not self._says_something(chosen):
            raise DropError("no chosen answer")
        if not chosen.wanted:
            raise DropError("the answer is marked as unwanted")
        return chosen

    def _says_something(self, answer: Turn) -> bool:
        return bool(self._format.without_stop(answer.content).strip() or answer.tool_calls or answer.reasoning.strip())


class PreferenceTokenizer(RowTokenizer):
    """Rows of the ids that a pair has `shared`, and of the rest of its `chosen` and of its `rejected` side."""

    def _answers(self, example: Example) -> Sequence[Turn]:
        chosen = self._chosen(example)
        if example.tied:
            raise DropError("the scores are tied")
        if example.rejected is None or not self._says_something(example.rejected):
            raise DropError("no rejected answer")
        if chosen == example.rejected:
            raise DropError("chosen and rejected are the same")
        return [chosen, example.rejected]

    def _rows(self, fitted: Fitted, cuts: set[str]) -> list[Row]:
        context = fitted.context.ids
        room = self._max_length - 1 - len(context)
        if fitted.answers[0] == fitted.answers[1]:
            raise DropError("chosen and rejected are the same")
        if room <= 0:
            raise DropError(NO_ROOM)
        # The score is read on the stop token, here as in PPO, so a cut answer keeps it.
        chosen, rejected = (ids[:-1][:room] + ids[-1:] for ids in fitted.answers)
        if chosen == rejected:
            raise DropError("chosen and rejected are the same within --max_seq_len")
        if fitted.length > self._max_length:
            cuts.add(ANSWER_CUT)
        shared = shared_length(chosen[:-1], rejected[:-1])
        sides = {"chosen": chosen[shared:], "rejected": rejected[shared:]}
        return [{"shared": context + chosen[:shared], **sides, "prompt_length": len(context)}]


class UnpairedTokenizer(RowTokenizer):
    """The same for labelled answers: the prompt is `shared`, and the answer is the `chosen` or the `rejected` side."""

    def _answers(self, example: Example) -> Sequence[Turn]:
        answer = example.chosen
        if example.tied:
            raise DropError("the scores are tied")
        if answer is None or not self._says_something(answer):
            raise DropError("no answer")
        if not answer.wanted and example.label is not False:
            raise DropError("the answer is marked as unwanted")
        if example.label is None:
            raise DropError("no label")
        return [answer]

    def _add(self, examples: dict[int, Example], result: TokenizedRows) -> None:
        super()._add(examples, result)
        for index, row in result.rows:
            if not examples[index].label:
                row.update(chosen=[], rejected=row["chosen"])

    def _rows(self, fitted: Fitted, cuts: set[str]) -> list[Row]:
        context = fitted.context.ids
        room = self._max_length - len(context)
        if room <= 0:
            raise DropError(NO_ROOM)
        if fitted.length > self._max_length:
            cuts.add(ANSWER_CUT)
        # A cut answer gets no stop token: that would teach the model to stop in mid-sentence.
        return [{"shared": context, "chosen": fitted.answers[0][:room], "rejected": [], "prompt_length": len(context)}]


class PromptTokenizer(RowTokenizer):
    """Rows of a `prompt`, up to and with the generation prompt or the assistant's opening words."""

    def _rows(self, fitted: Fitted, cuts: set[str]) -> list[Row]:
        ids = fitted.context.ids
        if (excess := len(ids) - self._max_length) <= 0:
            return [{"prompt": ids}]
        spans = self._prompt.spans(fitted.prompt)
        start, end = fitted.context.positions(spans[max(0, len(spans) - 1 - fitted.prompt.is_prefilled)])
        if excess >= end - start:
            raise DropError("no room for the question within --max_prompt_seq_len")
        cuts.add("start of the last turn removed")
        return [{"prompt": ids[:start] + ids[start + excess :]}]


@contextmanager
def counting_drops(index: int, result: TokenizedRows) -> Iterator[None]:
    """An example that cannot be used is counted under its reason, and the batch goes on."""
    try:
        yield
    except DropError as reason:
        result.dropped[str(reason)] += 1
    except NoPlaceError as error:
        result.dropped[str(error).partition(". ")[0]] += 1
        result.without_place[index] = str(error)
    except UnrenderableError as error:
        result.dropped[f"refused by the chat template: {str(error)[:100]}"] += 1


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens both start with."""
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))
