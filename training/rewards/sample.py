"""An answer to be scored, as text."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from data_utils.errors import quoted
from data_utils.examples.conversation import Dialogue

_MARKERS = {"user": "Human: ", "assistant": "Assistant: "}
_SHOWN = 300


class Sample(NamedTuple):
    turns: Dialogue  # the prompt as the data has it, uncut
    completion: str
    completion_ids: list[int] | None = None  # with the stop token, if there is one
    stopped: bool = True  # by itself, before the limit
    columns: Mapping[str, Any] = {}
    as_messages: bool = False  # the data has its prompt as a list of messages

    @classmethod
    def of(cls, row: Mapping[str, Any], ids: Sequence[int], tokenizer: Any, stop_ids: Collection[int]) -> "Sample":
        """`row` is of a PPO cache, which has the turns only where a reward reads them."""
        stopped = ids[-1] in stop_ids
        # The marker format has a space between its cue and the answer.
        text = tokenizer.decode(ids[:-1] if stopped else ids, skip_special_tokens=True).removeprefix(" ")
        return cls(row.get("turns", ()), text, list(ids), stopped, row["columns"], row.get("as_messages", False))

    @property
    def prompt(self) -> str:
        """A lone question as it is, and a longer dialogue with the Human:/Assistant: markers."""
        if len(self.turns) == 1:
            return self.turns[0].content
        return "".join(f"\n\n{_MARKERS.get(t.role, '')}{t.content}" for t in self.turns) + "\n\nAssistant:"

    @property
    def length(self) -> int:
        """In tokens, or without a tokenizer in characters."""
        return len(self.completion if self.completion_ids is None else self.completion_ids)

    def __str__(self) -> str:
        prompt = self.prompt if len(self.prompt) <= _SHOWN else "..." + self.prompt[3 - _SHOWN :]
        return f"the prompt {quoted(prompt, _SHOWN)} with the answer {quoted(self.completion, _SHOWN)}"
