"""Keeps a role marker in the data from opening or ending a turn. Other added tokens stay the tokens that they are."""

import re
from collections.abc import Iterable
from typing import Any

from data_utils.examples.conversation import ToolCall, Turn

THINK = "<think>"
THINK_END = "</think>"
# Many base models have these, though no template of theirs writes them.
ENDS_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>")
_USUAL_MARKERS = ("<|im_start|>", "<|im_end|>", *ENDS_OF_TEXT)
# ASCII, so that it comes through whatever a template does to a text, `tojson` included.
_STAND_IN = "~d3rlhf-spelled-{}~"


def pattern_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches any of them, the longest first as a tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=lambda token: (-len(token), token)))) or "(?!)")


def stand_ins_for(tokens: Iterable[str]) -> dict[str, str]:
    """By token, a text that no template acts on."""
    return {token: _STAND_IN.format(place) for place, token in enumerate(sorted(tokens))}


class ControlTokens:
    """In a row's text each becomes a stand-in, which the template cannot act on and the encoder spells out.

    `frames` is what the template writes around plain turns, and `mentions` all else that it is known to write.
    """

    def __init__(self, tokenizer: Any, frames: str, mentions: str) -> None:
        added = {token.content: token for token in tokenizer.added_tokens_decoder.values() if token.content.strip()}
        named = (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token, *_USUAL_MARKERS)
        candidates = added.keys() - {THINK, THINK_END}
        self.markers = {token for token in candidates if token in named or token in frames}
        # An assistant may write a tool call's own tokens, and a system prompt explain them. A user may not forge them.
        everything = self.markers | {token for token in candidates if added[token].special and token in mentions}
        self.stand_ins = stand_ins_for(everything)
        # What else a tool's result might forge: any token that is special, or looks like a tag.
        self.tags = {token for token in added if added[token].special or token[0] + token[-1] in ("<>", "[]")}
        self.special_markers = {token for token in self.markers if added[token].special}
        self._markers = pattern_of(self.markers)
        self._everything = pattern_of(everything)

    def escaped(self, value: Any, is_from_outside: bool = False) -> Any:
        """A text, or JSON values. What comes from outside is what a user or a tool has said."""
        if isinstance(value, str):
            return (self._everything if is_from_outside else self._markers).sub(self._stand_in, value)
        if isinstance(value, dict):
            return {self.escaped(name): self.escaped(item) for name, item in value.items()}
        return [self.escaped(item) for item in value] if isinstance(value, list | tuple) else value

    def escaped_turn(self, turn: Turn) -> Turn:
        """The turn itself if it has nothing to escape."""
        content = self.escaped(turn.content, turn.role in ("user", "tool"))
        if not (turn.reasoning or turn.tool_calls or turn.call_id or turn.name):
            return turn if content is turn.content else turn._replace(content=content)
        reasoning, call_id, name = self.escaped([turn.reasoning, turn.call_id, turn.name])
        calls = tuple(ToolCall(*self.escaped(call)) for call in turn.tool_calls)
        return turn._replace(content=content, reasoning=reasoning, tool_calls=calls, call_id=call_id, name=name)

    def _stand_in(self, found: re.Match[str]) -> str:
        return self.stand_ins[found[0]]
