"""A shortcut for an agent's long run of calls and results, which would otherwise be rendered anew for each answer."""

import re
from typing import NamedTuple

from data_utils.tokenization.answers import AnswerRenderer
from data_utils.tokenization.probes import CALL, QUESTION, RESULT
from data_utils.tokenization.prompts import Prompt, PromptRenderer
from data_utils.tokenization.templates import UnrenderableError

_SHORTEST_RUN = 8  # below this, the checks cost as much as they save


class Served(NamedTuple):
    end: int  # of its prompt, in the text of the last one
    answer: str


def last_run(whole: Prompt, prompts: PromptRenderer, answers: AnswerRenderer) -> dict[int, Served]:
    """By their places, the answers to tools since the user's last turn, if each one's prompt is the start of `whole`.

    They are found by the cue after a result. The run's first and last are rendered in full, and must agree.
    """
    turns = whole.turns
    start = max((at for at, turn in enumerate(turns) if turn.role in ("user", "system")), default=0)
    run = [at for at in range(start + 1, len(turns)) if turns[at].role == "assistant" and turns[at - 1].role == "tool"]
    if len(run) < _SHORTEST_RUN or turns[-1].role != "tool":
        return {}
    try:
        short = prompts.of_escaped((QUESTION, CALL, RESULT), whole.tools)
        first, last = (prompts.of_escaped(turns[:at], whole.tools) for at in (run[0], run[-1]))
        cue = short.text.rpartition(RESULT.content)[2]
        # Only a role marker is sure to be the template's own text.
        if not any(marker in cue for marker in prompts.format.control.markers):
            return {}
        found = re.compile(re.escape(cue)).finditer(whole.text, len(first.text) - len(cue), len(last.text))
        ends = [each.end() for each in found]
        if len(ends) != len(run):
            return {}
        served = {at: Served(end, answers.of_escaped(short, turns[at])) for at, end in zip(run, ends, strict=True)}
        for at, prompt in ((run[0], first), (run[-1], last)):
            if (whole.text[: served[at].end], served[at].answer) != (
                prompt.text,
                answers.of_escaped(prompt, turns[at]),
            ):
                return {}
    except UnrenderableError:  # the long way says which turn it is, or passes over a masked one
        return {}
    return served
