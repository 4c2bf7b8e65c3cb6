"""What happened in an episode, as text and figures. Nothing is trained from it: the sampled ids are kept for that."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from data_utils.examples.conversation import Dialogue, Turn


class Transcript(NamedTuple):
    seed: Sequence[int]  # of the environment's start
    observation: str = ""  # what `reset` added to the prompt
    turns: Dialogue = ()  # the assistant's and the tools', after the prompt
    iterations: int = 0  # the first so many of the assistant's turns had their calls run
    calls: int = 0
    failures: int = 0
    result_tokens: int = 0
    checksum: int = 0  # of the observation and of what the tools returned, which tells whether a replay is faithful

    @classmethod
    def from_json(cls, text: str) -> "Transcript":
        transcript = cls(*json.loads(text))
        return transcript._replace(turns=tuple(map(Turn.from_stored, transcript.turns)))

    def as_json(self) -> str:
        """As episodes and kept answers hold it."""
        return json.dumps(self._replace(turns=tuple(turn.stored() for turn in self.turns)))  # type: ignore[misc]

    def prompt(self, turns: Dialogue) -> Dialogue:
        """A row's turns as the model was given them."""
        return (*turns[:-1], turns[-1]._replace(content=turns[-1].content + self.observation))


def tool_metrics(transcripts: Sequence[Transcript]) -> dict[str, float]:
    """Calls for each episode, and the share of them that failed."""
    if not transcripts:
        return {}
    calls = sum(each.calls for each in transcripts)
    failures = sum(each.failures for each in transcripts)
    return {"tools/call_frequency": calls / len(transcripts), "tools/failure_frequency": failures / max(calls, 1)}
