"""Tools' results -> the ids that follow a sampled turn, as the chat template would write them after its calls."""

import json
import re
from collections.abc import Sequence

from data_utils.errors import DataError
from data_utils.examples.conversation import ToolCall, Turn
from data_utils.tokenization.answers import shared_markers
from data_utils.tokenization.chat_format import ChatFormat
from data_utils.tokenization.control_tokens import pattern_of, stand_ins_for
from data_utils.tokenization.encoder import Encoder
from data_utils.tokenization.probes import CALL, QUESTION, TOOLS
from data_utils.tokenization.prompts import END_MARK, OTHER_TEMPLATE

_USUAL_ID = re.compile("[A-Za-z0-9]{9}")  # Mistral's templates refuse any other


class ResultEncoder:
    """A result is text: whatever in it looks like a tag or a special token is spelled out. Threads may share one."""

    def __init__(self, chat_format: ChatFormat) -> None:
        self._probes = chat_format.probes
        self._stand_ins = stand_ins_for(chat_format.control.tags | chat_format.control.markers)
        self._tags = pattern_of(self._stand_ins)
        self._encoder = Encoder(chat_format, self._stand_ins)
        self._stops = pattern_of(chat_format.tokenizer.convert_ids_to_tokens(chat_format.stop_ids))
        self._stop_token = chat_format.stop_token
        if not self._after_calls([Turn("tool", "Result", name="tool", call_id=CALL.tool_calls[0].id)]):
            raise DataError(f"The chat template has no place for a tool's result. {OTHER_TEMPLATE}.")

    def __call__(self, results: Sequence[Turn]) -> list[int]:
        """From after the turn's stop token, through the generation prompt. Empty if the template refuses them."""
        turns = [
            Turn(
                "tool",
                self._tags.sub(lambda found: self._stand_ins[found[0]], result.content),
                name=result.name,
                call_id=result.call_id if _USUAL_ID.fullmatch(result.call_id) else f"call{place % 10**5:05}",
            )
            for place, result in enumerate(results, start=1)
        ]
        text = self._after_calls(turns)
        return self._encoder.continuations([self._stop_token], [text])[0] if text else []

    def _after_calls(self, results: Sequence[Turn]) -> str:
        """The sampled turn is not rendered again. Made-up calls take its place, and what follows them is kept."""
        calls = [ToolCall(result.name, "{}", result.call_id) for result in results]
        calls[-1] = calls[-1]._replace(arguments=json.dumps({"key": END_MARK}))
        for made in (calls, calls[-1:]):  # some take one call in a turn
            turns = (QUESTION, Turn("assistant", "", tool_calls=tuple(made)))
            if following := self._probes.attempt((*turns, *results), True, TOOLS).partition(END_MARK)[2]:
                alone = self._probes.attempt(turns, False, TOOLS).partition(END_MARK)[2]
                return following[self._end_of_turn(alone, following) :]
        return ""

    def _end_of_turn(self, alone: str, following: str) -> int:
        """Where the stop token ends. It may open the result, or be another one once the turn is history."""
        shared = shared_markers(alone, following)
        tag = self._tags.match(following, shared)
        end = tag.end() if tag else shared
        if stop := self._stops.search(following, 0, end):
            return stop.end()
        return end if shared < len(alone) else shared
