"""Reasoning that is written inline, between think tags."""

from typing import NamedTuple

from data_utils.examples.conversation import Turn
from data_utils.tokenization.control_tokens import THINK, THINK_END

_HIDDEN = {THINK: "~d3rlhf-think~", THINK_END: "~d3rlhf-think-end~"}


class ThinkBlock(NamedTuple):
    """The parts join to the block as it was written."""

    opening: str  # the tag and the line breaks after it; empty where the generation prompt had them
    reasoning: str
    closing: str  # the tag and the line breaks around it

    @classmethod
    def around(cls, reasoning: str, on_own_lines: bool = True) -> "ThinkBlock":
        """For reasoning that came without tags."""
        if on_own_lines:
            return cls(f"{THINK}\n", reasoning.strip("\n"), f"\n{THINK_END}\n\n")
        return cls(THINK, reasoning.strip("\n"), THINK_END)


def split_think_block(content: str) -> tuple[ThinkBlock | None, str]:
    """The block that an answer starts with, and the rest. Tags in the middle of an answer are only its subject."""
    head, found, tail = content.partition(THINK_END)
    inside = head.lstrip().removeprefix(THINK)
    if not found or THINK in inside:
        return None, content
    reasoning = inside.strip("\n")
    rest = tail.lstrip("\n")
    start = len(inside) - len(inside.lstrip("\n"))
    opening = THINK + inside[:start] if head.lstrip().startswith(THINK) else ""
    return ThinkBlock(
        opening, reasoning, inside[start + len(reasoning) :] + THINK_END + tail[: len(tail) - len(rest)]
    ), rest


def with_reasoning_apart(turn: Turn) -> Turn:
    """The turn with its inline reasoning moved into the field."""
    block, content = split_think_block(turn.content)
    return turn._replace(content=content, reasoning=turn.reasoning or block.reasoning) if block else turn


def opens_reasoning(prompt: str) -> bool:
    """Whether the model's answer to this text starts inside a think block."""
    return prompt[-40:].rstrip().endswith(THINK)


def closes_reasoning(prompt: str) -> bool:
    """Whether this text has switched thinking off, by ending the block itself."""
    return prompt[-40:].rstrip().endswith(THINK_END)


def is_left_open(answer: Turn) -> bool:
    """Whether it starts a think block and ends inside it."""
    content = answer.content
    return content.lstrip().startswith(THINK) and THINK_END not in content and not answer.tool_calls


def continued(prompt: str, words: str) -> str:
    """Words that start with a think tag, less that tag if the prompt has it already."""
    return words.lstrip().removeprefix(THINK).lstrip("\n") if opens_reasoning(prompt) else words


def with_tags_hidden(text: str) -> str:
    """Templates cut a text at any think tag, which would lose the words of an answer that only mentions one."""
    return text.replace(THINK, _HIDDEN[THINK]).replace(THINK_END, _HIDDEN[THINK_END])


def with_tags_shown(text: str) -> str:
    """The reverse of `with_tags_hidden`."""
    return text.replace(_HIDDEN[THINK], THINK).replace(_HIDDEN[THINK_END], THINK_END)
