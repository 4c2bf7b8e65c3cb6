"""Makes each phase's rows: fits examples into the length limit, and counts what that costs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from data_utils.batching import shared_prefix_length
from data_utils.chat_format import ChatFormat, UnrenderableError
from data_utils.conversation import Dialogue, Example
from data_utils.errors import DataError
from data_utils.splits import Phase
from data_utils.tokenizing import Tokenized, tokenize

Row = dict[str, list[int]]

COLUMNS = {
    Phase.SFT: ("input_ids", "label_spans"),
    Phase.REWARD: ("shared", "chosen", "rejected"),
    Phase.PPO: ("prompt",),
}
TRAIN_ON = ("assistant", "last_answer", "all")


class _Fitted(NamedTuple):
    prompt: Dialogue
    sequences: list[Tokenized]  # one per answer; for PPO, the prompt alone
    lost_turns: bool


class _DropError(Exception):
    """The row cannot be used. The message is the reason under which it is counted."""


@dataclass
class PhaseEncoder:
    chat_format: ChatFormat
    phase: Phase
    max_length: int
    train_on: str = "assistant"
    dropped: Counter[str] = field(default_factory=Counter)
    cut: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        if self.train_on not in TRAIN_ON:
            raise DataError(f"--train_on is one of {', '.join(TRAIN_ON)}, not {self.train_on}.")

    def encode(self, examples: Sequence[Example]) -> list[Row]:
        make_row = {Phase.SFT: self._sft_row, Phase.REWARD: self._reward_row, Phase.PPO: self._ppo_row}[self.phase]
        rows = []
        for fitted in self._without_old_turns(examples):
            try:
                rows.append(make_row(fitted))
            except _DropError as reason:
                self.dropped[str(reason)] += 1
                continue
            if fitted.lost_turns:
                self.cut["oldest turns removed"] += 1
            if any(len(sequence.ids) > self.max_length for sequence in fitted.sequences):
                self.cut["start of the last turn removed" if self.phase is Phase.PPO else "end of answer removed"] += 1
        return rows

    def _answers(self, example: Example) -> Sequence[str | None]:
        if not any(turn.content.strip() for turn in example.prompt):
            raise _DropError("empty prompt")
        if self.phase is Phase.PPO:
            return [None]
        if not (example.chosen or "").strip():
            raise _DropError("no chosen answer")
        if self.phase is Phase.SFT:
            return [example.chosen]
        if not (example.rejected or "").strip():
            raise _DropError("no rejected answer")
        if example.chosen == example.rejected:
            raise _DropError("chosen and rejected are the same")
        return [example.chosen, example.rejected]

    def _without_old_turns(self, examples: Sequence[Example]) -> list[_Fitted]:
        """Tokenise in batches; what is too long loses its oldest turns and goes round again."""
        fitted: dict[int, _Fitted] = {}
        pending = {index: example.prompt for index, example in enumerate(examples)}
        while pending:
            rendered = {}
            for index, prompt in pending.items():
                try:
                    rendered[index] = [self.chat_format.render(prompt, text) for text in self._answers(examples[index])]
                except _DropError as reason:
                    self.dropped[str(reason)] += 1
                except UnrenderableError as error:
                    self.dropped[f"refused by the chat template: {str(error)[:100]}"] += 1
            tokenized = iter(tokenize(self.chat_format, [text for texts in rendered.values() for text in texts]))
            prompts, pending = pending, {}
            for index, texts in rendered.items():
                prompt, sequences = prompts[index], [next(tokenized) for _ in texts]
                shorter = self._shorten(prompt, max(sequences, key=lambda sequence: len(sequence.ids)))
                if shorter == prompt:
                    fitted[index] = _Fitted(prompt, sequences, lost_turns=prompt != examples[index].prompt)
                else:
                    pending[index] = shorter
        return [fitted[index] for index in sorted(fitted)]

    def _shorten(self, prompt: Dialogue, sequence: Tokenized) -> Dialogue:
        """Remove as few old exchanges as will do. System turns and the last user turn always stay."""
        excess = len(sequence.ids) - self.max_length
        starts = [index for index, turn in enumerate(prompt) if turn.role == "user"]
        if excess <= 0 or not starts:
            return prompt
        first = next(index for index, turn in enumerate(prompt) if turn.role != "system")
        saved = {start: sequence.turns[start][0] - sequence.turns[first][0] for start in starts}
        keep = next((start for start in starts if saved[start] >= excess), starts[-1])
        return tuple(turn for index, turn in enumerate(prompt) if index >= keep or turn.role == "system")

    def _sft_row(self, fitted: _Fitted) -> Row:
        ids, turns = fitted.sequences[0]
        if turns[-1][0] >= self.max_length:
            raise _DropError("no room for the answer within --max_seq_len")
        # A cut answer gets no stop token: that would teach the model to stop in mid-sentence.
        ids = ids[: self.max_length]
        spans = [(0 if self.train_on == "all" else turns[-1][0], len(ids))]
        if self.train_on == "assistant":
            earlier = zip(fitted.prompt, turns, strict=False)
            spans[:0] = [span for turn, span in earlier if turn.role == "assistant"]
        return {"input_ids": ids, "label_spans": [position for span in spans for position in span]}

    def _reward_row(self, fitted: _Fitted) -> Row:
        if any(sequence.turns[-1][0] >= self.max_length - 1 for sequence in fitted.sequences):
            raise _DropError("no room for the answer within --max_seq_len")
        # The score is read on the stop token, here as in PPO, so a cut answer keeps it.
        chosen, rejected = (ids[:-1][: self.max_length - 1] + ids[-1:] for ids, _ in fitted.sequences)
        if chosen == rejected:
            raise _DropError("chosen and rejected are the same within --max_seq_len")
        shared = shared_prefix_length([chosen, rejected])
        return {"shared": chosen[:shared], "chosen": chosen[shared:], "rejected": rejected[shared:]}

    def _ppo_row(self, fitted: _Fitted) -> Row:
        ids, turns = fitted.sequences[0]
        excess = max(0, len(ids) - self.max_length)
        start, end = turns[-1]
        if excess and excess >= end - start:
            raise _DropError("no room for the question within --max_prompt_seq_len")
        return {"prompt": ids[:start] + ids[start + excess :]}
