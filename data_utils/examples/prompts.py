"""How a prompt and its answers, each of them text or messages, become an `Example`."""

import os.path
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from data_utils.errors import DataError, quoted
from data_utils.examples.cells import is_list, text_of
from data_utils.examples.conversation import Dialogue, Example, Turn, within_limit
from data_utils.examples.messages import message_turns

_MARKER_ROLES = {"Human": "user", "Assistant": "assistant"}
# Strictest first: where blank lines part the turns, a "Human:" in the middle of a line is only text.
_MARKER_PATTERNS = [re.compile(rf"(?:\A\s*|{gap})(Human|Assistant): ?") for gap in (r"\r?\n\r?\n", r"\r?\n", r"\s")]
_USUAL_MARKERS = re.compile(r"\n\n(Human|Assistant): ?")  # the first of those, many times faster where it applies
_CUE_PATTERNS = [re.compile(rf"{gap}Assistant:") for gap in (r"\n\r?\n", r"\n", r"\s")]


class ColumnNames(NamedTuple):
    """What an error calls a row's three values."""

    prompt: str = "prompt"
    chosen: str = "chosen"
    rejected: str = "rejected"


_USUAL_NAMES = ColumnNames()


def make_example(prompt: Any, chosen: Any, rejected: Any, names: ColumnNames = _USUAL_NAMES) -> Example:
    """Brings a row's three values to one form. Each is text or messages, and answers may be whole dialogues.

    A prompt that ends in the assistant's opening words keeps them as its last turn, and the answers continue them.
    """
    if prompt is None and isinstance(chosen, str):
        prompt, chosen, rejected = _split_transcripts(chosen, rejected, names)
    marked_prompt = ""
    if is_list(prompt):
        turns = message_turns(prompt, names.prompt)
    else:
        prompt = text_of(prompt, names.prompt)
        marked = _marked_turns(prompt) if prompt else ()
        turns = (Turn("user", prompt),) if marked is None else marked
        marked_prompt = prompt if marked else ""
    lead, chosen = _answer(chosen, names.chosen, marked_prompt)
    other_lead, rejected = _answer(rejected, names.rejected, marked_prompt)
    if lead or other_lead:
        lead = _shared_lead(turns, lead, other_lead, bool(chosen and rejected), names)
        if turns and turns[-1].role == "assistant" and lead == turns[:-1]:
            return within_limit(_with_repeated_prefill(turns, chosen, rejected))
        turns = _with_lead(turns, lead, names)
    closed = False
    if turns and turns[-1].role == "assistant":
        if marked_prompt.rstrip().endswith("Assistant:"):
            closed = True
        elif lead:
            raise DataError(f"{quoted(names.chosen)} ends with two messages of the assistant's. Join them")
        elif turns[-1].tool_calls:
            raise DataError(f"{quoted(names.prompt)} ends with a tool call. Add its result, or make it the answer")
        elif turns[-1].text.strip():
            return within_limit(Example(turns, chosen, rejected))
        else:
            turns = turns[:-1]
            closed = bool(turns) and turns[-1].role == "assistant"
    chosen = _without_gap(chosen, marked_prompt)
    rejected = _without_gap(rejected, marked_prompt)
    return within_limit(Example(turns, chosen, rejected, closed=closed))


def _marked_turns(prompt: str) -> Dialogue | None:
    """The turns of a `Human:`/`Assistant:` prompt, less its closing cue; None for a bare prompt."""
    if "Human:" not in prompt and prompt.rstrip().endswith("\nAssistant:"):
        prompt = re.sub(r"(?m)^User:", "Human:", prompt)
        if "Human:" not in prompt and prompt.count("\nAssistant:") > 1:
            return None  # with the user's turns unmarked, they would pass for the assistant's
    opens = prompt.lstrip().startswith("Human:")
    closes = prompt.rstrip().endswith("Assistant:")
    if not (opens or closes):
        return None
    # Markers in the middle of a line count only in a prompt that has both ends marked.
    patterns = _MARKER_PATTERNS[: 3 if opens and closes else 2]
    if prompt.startswith("\n\nHuman:") and "\r" not in prompt:
        patterns[0] = _USUAL_MARKERS
    for pattern in patterns:
        preamble, *parts = pattern.split(prompt)
        turns = [Turn(_MARKER_ROLES[marker], text) for marker, text in zip(parts[::2], parts[1::2], strict=True)]
        if closes:
            if not turns or turns[-1].role != "assistant" or turns[-1].content.strip():
                continue
            turns.pop()
        elif len(turns) == 1 and pattern is not patterns[-1]:
            continue
        if preamble.strip():
            turns.insert(0, Turn("system" if turns and turns[0].role == "user" else "user", preamble))
        return tuple(turns)
    return None


def _split_transcripts(chosen: str, rejected: Any, names: ColumnNames) -> tuple[str | None, str, Any]:
    """Cuts whole dialogues at the last cue that they share, so an answer may itself hold a marker."""
    other = rejected if isinstance(rejected, str) and rejected.strip() else None
    shared = chosen if other is None else os.path.commonprefix([chosen, other])  # noqa: RUF071 (text, not paths)
    for pattern in _CUE_PATTERNS if "Human:" in shared else ():
        if ends := [cue.end() for cue in pattern.finditer(shared)]:
            return chosen[: ends[-1]], chosen[ends[-1] :], rejected if other is None else other[ends[-1] :]
    if other is not None and chosen.lstrip().startswith("Human:"):
        raise DataError(f"{quoted(names.chosen)} and {quoted(names.rejected)} differ before their first answers")
    return None, chosen, rejected


def _answer(value: Any, column: str, marked_prompt: str) -> tuple[Dialogue, Turn | None]:
    """The turns that an answer brings along ahead of itself, and the answer."""
    if value is None:
        return (), None
    lead: Dialogue = ()
    answer = None
    if not isinstance(value, str) and (isinstance(value, Mapping) or is_list(value)):
        turns = message_turns([value] if isinstance(value, Mapping) else value, column)
        if turns and turns[-1].role != "assistant":
            raise DataError(f"{quoted(column)} must end with a message of the assistant's")
        lead = turns[:-1]
        answer = turns[-1] if turns else None
        value = answer.content if answer else None
    text = text_of(value, column)
    if text is None:
        return lead, None
    text = text.removeprefix(marked_prompt)
    return lead, answer._replace(content=text) if answer else Turn("assistant", text)


def _without_gap(answer: Turn | None, marked_prompt: str) -> Turn | None:
    """The space after "Assistant:" belongs to the format. Without markers, a longer run is indentation."""
    if answer is None or not answer.content.startswith(" ") or (not marked_prompt and answer.content.startswith("  ")):
        return answer
    return Turn(answer.role, answer.content[1:], *answer[2:])


def _shared_lead(prompt: Dialogue, lead: Dialogue, other: Dialogue, is_pair: bool, names: ColumnNames) -> Dialogue:
    """The turns ahead of the answers. One side may leave them out, unless they are the other's own use of tools."""
    if lead and other:
        differ = lead != other
    else:
        differ = is_pair and bool(prompt) and any(turn.role == "tool" and turn not in prompt for turn in lead or other)
    if differ:
        raise DataError(
            f"{quoted(names.chosen)} and {quoted(names.rejected)} differ before their last turns, and a pair is two "
            "answers to one dialogue. End both at the first turn in which they differ"
        )
    return lead or other


def _with_repeated_prefill(prompt: Dialogue, chosen: Turn | None, rejected: Turn | None) -> Example:
    """For answers that are whole dialogues. If they do not go on from the prompt's last turn, they take its place."""
    opening = prompt[-1].content
    answers = [answer for answer in (chosen, rejected) if answer]
    if not (opening.strip() and all(each.content.startswith(opening) and each.content != opening for each in answers)):
        return Example(prompt[:-1], chosen, rejected)
    chosen, rejected = (each and each._replace(content=each.content[len(opening) :]) for each in (chosen, rejected))
    return Example(prompt, chosen, rejected)


def _with_lead(prompt: Dialogue, lead: Dialogue, names: ColumnNames) -> Dialogue:
    """Answers that are dialogues either repeat the prompt or continue it."""
    if lead[: len(prompt)] == prompt:
        return lead
    if not prompt or lead[0].role == "assistant" or prompt[-1].role != "user":
        return prompt + lead
    if not any(prompt[-1].content.strip() in turn.content for turn in lead):
        raise DataError(f"{quoted(names.chosen)} is a dialogue that does not hold the row's {quoted(names.prompt)}")
    system = tuple(turn for turn in prompt if turn.role == "system")
    return lead if lead[0].role == "system" else system + lead
