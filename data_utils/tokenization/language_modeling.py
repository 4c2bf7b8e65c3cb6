"""Examples -> SFT rows. Each answer is trained after the very tokens that the model is served before it.

Many templates write an answer in one way when it is the last turn, and in another once it is history: they drop its
reasoning, or change its end token. Such an answer becomes a branch, which shares its start with the row's trunk.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

from data_utils.examples.conversation import Example, Turn
from data_utils.tokenization.agent_runs import last_run
from data_utils.tokenization.chat_format import ChatFormat
from data_utils.tokenization.plain_text import add_texts
from data_utils.tokenization.probes import ANSWER, FOLLOW_UP, QUESTION, SYSTEM
from data_utils.tokenization.prompts import Span
from data_utils.tokenization.reasoning import is_left_open
from data_utils.tokenization.templates import UnrenderableError
from data_utils.tokenization.truncation import (
    ANSWER_CUT,
    NO_ROOM,
    DropError,
    Fitted,
    Row,
    RowTokenizer,
    TokenizedRows,
    shared_length,
)

TRAIN_ON = ("assistant", "last_answer", "all")
_MOST_BRANCHES = 64  # a step holds each as a whole sequence


@dataclass
class _Sequence:
    ids: list[int]
    spans: list[Span] = field(default_factory=list)  # of the tokens in the loss


class LanguageModelingTokenizer(RowTokenizer):
    """Rows of `input_ids`, `label_spans` and `branches`, with at most `max_length` tokens in all.

    `input_ids` has the trunk, and then each branch's own tokens. `label_spans` has the start and the end of each run of
    the trunk's tokens that is in the loss. A branch is how many tokens it shares, how many it owns, and its spans.
    """

    _finds_answers = True

    def __init__(self, chat_format: ChatFormat, max_length: int, train_on: str = "assistant") -> None:
        super().__init__(chat_format, max_length)
        self._train_on = train_on

    def _add(self, examples: dict[int, Example], result: TokenizedRows) -> None:
        dialogues = {index: self._trainable(each, result) for index, each in examples.items() if each.text is None}
        super()._add(dialogues, result)
        if len(dialogues) < len(examples):
            texts = {index: each.text for index, each in examples.items() if each.text is not None}
            add_texts(texts, self._prompt, self._encoder, self._max_length, result)
            result.rows.sort(key=lambda entry: entry[0])

    def _trainable(self, example: Example, result: TokenizedRows) -> Example:
        """The dialogue up to its last answer that is wanted."""
        turns = (*example.prompt, example.chosen) if example.chosen else example.prompt
        if not example.unanswered and all(turn.wanted for turn in turns):
            return example
        prefill = len(example.prompt) - 1 if example.prefill else None
        answers = [at for at, turn in enumerate(turns) if turn.role == "assistant" and at != prefill]
        wanted = [at for at in answers[-1 if self._train_on == "last_answer" else 0 :] if turns[at].wanted]
        if example.unanswered:
            result.cut["unanswered last turn removed"] += 1
        if wanted and (unwanted := sum(not turns[at].wanted for at in answers)):
            result.cut["masked answer left out of the loss"] += unwanted
        if not (answers and (example.chosen or example.unanswered)):
            return example
        last = (wanted or answers)[-1]
        return example._replace(prompt=turns[:last], chosen=turns[last], closed=last - 1 != prefill)

    def _answers(self, example: Example) -> Sequence[Turn]:
        chosen = self._chosen(example)
        earlier = example.prompt[:-1] if example.prefill else example.prompt
        # Its stop token would teach the model to stop in mid-thought.
        if any(turn.role == "assistant" and turn.wanted and is_left_open(turn) for turn in (*earlier, chosen)):
            raise DropError("the answer's think block is never closed")
        return [chosen]

    def _rows(self, fitted: Fitted, cuts: set[str]) -> list[Row]:
        prompt, context, (answer,) = fitted
        history = prompt.turns[: len(prompt.turns) - prompt.is_prefilled]
        earlier = [at for at, turn in enumerate(history) if turn.role == "assistant" and turn.wanted]
        last = _Sequence(context.ids + answer, [(len(context.ids), fitted.length)])
        others: Iterator[_Sequence] = iter(())
        if earlier and self._train_on != "last_answer":
            if len(context.ids) < self._max_length and (spans := self._spans_in_history(fitted, earlier)):
                last.spans += spans
            else:
                others = self._as_served(fitted, self._within_limit(fitted, earlier))
        rows = list(self._packed(chain([last], others), self._unwanted(fitted), cuts))
        if not rows:
            raise DropError(NO_ROOM)
        return rows

    @cached_property
    def _keeps_plain_answers(self) -> bool:
        """Whether a plain answer, with its prompt, is the start of every later prompt."""
        attempt = self._format.probes.attempt
        answer = self._answer(self._prompt(Example((QUESTION,))), ANSWER)
        prompts = ((attempt(turns, True), turns) for turns in ((QUESTION,), (SYSTEM, QUESTION)))
        return all(
            attempt((*turns, ANSWER, FOLLOW_UP), True).startswith(text + answer) for text, turns in prompts if text
        )

    def _spans_in_history(self, fitted: Fitted, earlier: list[int]) -> list[Span] | None:
        """The quick way, for plain answers that the last prompt has as they were generated. None if any is not."""
        prompt, context, _ = fitted
        has_markers = self._format.template.has_markers
        if prompt.tools or any(turn.reasoning or turn.tool_calls for turn in prompt.turns):
            return None
        if not has_markers and (
            not self._keeps_plain_answers or any("think>" in turn.content for turn in prompt.turns)
        ):
            return None
        contents = self._prompt.spans(prompt)
        spans = []
        for index in earlier:
            if (characters := self._prompt.answer_span(prompt.text, contents[index])) is None:
                return None
            start, end = context.positions(characters)
            is_clean = context.ids[start - 1] == context.ids[-1] and context.ids[end - 1] == self._format.stop_id
            if not has_markers and (not is_clean or prompt.turns[index].content[:1].isspace()):
                return None
            spans.append((start, end))
        return spans

    def _within_limit(self, fitted: Fitted, earlier: list[int]) -> list[int]:
        """Those that may begin before the limit, so that a huge dialogue is not rendered for each of the rest."""
        if len(fitted.context.ids) < self._max_length:
            return earlier
        spans = self._prompt.spans(fitted.prompt)
        return [at for at in earlier if not at or fitted.context.position(spans[at - 1][1]) < self._max_length]

    def _as_served(self, fitted: Fitted, answers: list[int]) -> Iterator[_Sequence]:
        """Each of these turns after its own prompt, the latest first."""
        whole, last, _ = fitted
        run = last_run(whole, self._prompt, self._answer)
        pieces: dict[str, list[int]] = {}
        for index in reversed(answers):
            if index in run and (context := last.up_to_cue(run[index].end)):
                before = whole.text
                answer = run[index].answer
            else:
                turns = whole.turns[:index]
                try:
                    prompt = self._prompt.of_escaped(turns, whole.tools)
                except UnrenderableError:
                    if any(turn.role == "user" for turn in turns):
                        raise
                    continue  # a greeting that this template can never be asked for is only context
                before = prompt.text
                context = self._encoder.piece_by_piece(before, pieces)
                answer = self._answer.of_escaped(prompt, whole.turns[index])
            (ids,) = self._encoder.continuations([before], [answer])
            yield _Sequence(context + ids, [(len(context), len(context) + len(ids))])

    def _unwanted(self, fitted: Fitted) -> list[Span]:
        """With --train_on all, the tokens of the answers that are left out of the loss."""
        prompt, context, _ = fitted
        if self._train_on != "all" or all(turn.wanted for turn in prompt.turns):
            return []
        contents = self._prompt.spans(prompt)
        gaps = []
        for index, turn in enumerate(prompt.turns):
            if turn.role == "assistant" and not turn.wanted:
                is_plain = not (turn.reasoning or turn.tool_calls)
                span = self._prompt.answer_span(prompt.text, contents[index]) if is_plain else None
                # Where its own bounds are not sure, all between its neighbours goes.
                after = next((start for start, end in contents[index + 1 :] if end > start), len(prompt.text))
                gaps.append(context.positions(span or (contents[index - 1][1] if index else 0, after)))
        return gaps

    def _packed(self, sequences: Iterator[_Sequence], unwanted: list[Span], cuts: set[str]) -> Iterator[Row]:
        """A sequence joins one that starts with it, or branches off the trunk, or else becomes the next row's trunk."""
        row: list[_Sequence] = []
        shares: list[int] = []
        tokens = 0
        trains_all = self._train_on == "all"
        for sequence in sequences:
            if len(sequence.ids) > self._max_length:
                cuts.add(ANSWER_CUT)
                if sequence.spans[0][0] >= self._max_length:
                    continue
                # A cut answer gets no stop token: that would teach the model to stop in mid-sentence.
                sequence.ids = sequence.ids[: self._max_length]
                sequence.spans[0] = sequence.spans[0][0], self._max_length
            ids = sequence.ids
            if host := next((each for each in (*row[:1], *row[-1:]) if each.ids[: len(ids)] == ids), None):
                host.spans += sequence.spans
                continue
            shared = shared_length(row[0].ids, ids) if row else 0
            if row and (tokens + len(ids) - shared > self._max_length or len(row) > _MOST_BRANCHES):
                yield _row(row, shares, unwanted if trains_all else None)
                trains_all = False  # the first trunk has had the prompts in its loss
                row = []
                shares = []
                tokens = shared = 0
            row.append(sequence)
            shares.append(shared)
            tokens += len(ids) - shared
        if row:
            yield _row(row, shares, unwanted if trains_all else None)


def _row(sequences: list[_Sequence], shares: list[int], gaps: list[Span] | None) -> Row:
    """With `gaps`, all other tokens of the trunk are in the loss, and none of them again in a branch."""
    trunk, *branches = sequences
    ids = list(trunk.ids)
    bounds = _bounds(trunk.spans) if gaps is None else [min(at, len(ids)) for at in (0, *_bounds(gaps), len(ids))]
    stored = []
    for branch, shared in zip(branches, shares[1:], strict=True):
        ids += branch.ids[shared:]
        least = 0 if gaps is None else shared
        stored.append([shared, len(branch.ids) - shared, *(max(at, least) for at in _bounds(branch.spans))])
    return {"input_ids": ids, "label_spans": bounds, "branches": stored}


def _bounds(spans: list[Span]) -> list[int]:
    return [bound for span in sorted(spans) for bound in span]
