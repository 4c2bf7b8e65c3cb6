"""An answer to be scored, as text."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from data_utils.errors import quoted
from data_utils.examples.conversation import Dialogue, Example, Tools, Turn, with_markers
from data_utils.tokenization.control_tokens import THINK
from data_utils.tokenization.reasoning import opens_reasoning
from training.environments.environment import Instance
from training.environments.transcript import Transcript
from training.errors import RewardError

if TYPE_CHECKING:  # it imports Transformers, and reward functions are checked before that
    from data_utils.tokenization.chat_format import ChatFormat

_SHOWN = 300
_TOKENS_OF_A_TAG = 12


class Sample(NamedTuple):
    turns: Dialogue  # the prompt as the data has it, uncut; it may end with the assistant's opening words
    completion: str
    completion_ids: list[int] | None = None  # with the stop token, if there is one
    stopped: bool = True  # by itself, before the limit
    columns: Mapping[str, Any] = {}
    as_messages: bool = False  # the data has its prompt as a list of messages
    tools: Tools = ()
    closed: bool = False  # as an `Example` has it
    answer: Turn | None = None  # from a file or from channels; `completion` has its reasoning and calls as text
    starts_in_reasoning: bool = False  # the template has opened a think block for it
    transcript: Transcript | None = None  # of an episode with tools, whose last answer is then the `completion`
    instance: Instance | RewardError | None = None  # its environment as it ended, or why that could not start

    @classmethod
    def of(
        cls, row: Mapping[str, Any], ids: Sequence[int], chat_format: "ChatFormat", stop_ids: Collection[int]
    ) -> "Sample":
        """`row` is of a PPO cache, which has the turns only where a reward reads them."""
        stopped = ids[-1] in stop_ids
        text = chat_format.decode(ids[:-1] if stopped else ids)
        given = {name: row[name] for name in ("columns", "as_messages", "tools", "closed") if name in row}
        sample = cls(row.get("turns", ()), text, list(ids), stopped, **given)
        if "prompt" in row:
            ending = chat_format.decode(row["prompt"][-_TOKENS_OF_A_TAG:].tolist())
            sample = sample._replace(starts_in_reasoning=opens_reasoning(ending))
        if sample.example.prefill:
            return sample
        answer = chat_format.turn_of(text)
        return sample._replace(completion=answer.text, answer=answer if answer.reasoning else None)

    def in_episode(self, transcript: Transcript, instance: Instance | RewardError | None = None) -> "Sample":
        """For ids that have several turns."""
        last = [turn for turn in transcript.turns if turn.role == "assistant"][-1]
        answer = last if last.reasoning or last.tool_calls else None
        return self._replace(completion=last.text, answer=answer, transcript=transcript, instance=instance)

    @property
    def example(self) -> Example:
        """Of its prompt alone."""
        return Example(self.turns, tools=self.tools, as_messages=self.as_messages, closed=self.closed)

    @property
    def dialogue(self) -> Dialogue:
        """The prompt's turns and the whole answer, with its opening words."""
        if self.example.prefill:
            return (*self.turns[:-1], self.turns[-1]._replace(content=self.turns[-1].content + self.completion))
        is_unchanged = self.answer and self.answer.text == self.completion
        return (*self.turns, self.answer if self.answer and is_unchanged else Turn("assistant", self.completion))

    @property
    def whole_completion(self) -> str:
        """With the opening words or the think tag that the prompt has for it."""
        if prefill := self.example.prefill:
            return prefill.content + self.completion
        return THINK + self.completion if self.starts_in_reasoning else self.completion

    @property
    def observed(self) -> "Sample":
        """With what its environment added to the prompt."""
        return self._replace(turns=self.transcript.prompt(self.turns)) if self.transcript else self

    @property
    def prompt(self) -> str:
        """A lone question as it is, and a longer dialogue with the Human:/Assistant: markers."""
        if len(self.turns) == 1:
            return self.turns[0].content
        lead = "\n\n" if self.turns and self.turns[0].role == "system" else ""
        return lead + with_markers(self.turns, self.closed)

    @property
    def length(self) -> int:
        """In tokens, or without a tokenizer in characters. Tools' results do not count."""
        results = self.transcript.result_tokens if self.transcript else 0
        return len(self.completion if self.completion_ids is None else self.completion_ids) - results

    def __str__(self) -> str:
        prompt = self.prompt if len(self.prompt) <= _SHOWN else "..." + self.prompt[3 - _SHOWN :]
        return f"the prompt {quoted(prompt, _SHOWN)} with the answer {quoted(self.completion, _SHOWN)}"
