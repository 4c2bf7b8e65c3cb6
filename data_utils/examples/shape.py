"""A record -> an `Example`, once its columns have their roles."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from data_utils.errors import DataError, listed, printable, quoted
from data_utils.examples.answer_columns import ANSWER_ROLES, with_answer_columns
from data_utils.examples.cells import WRITTEN_MESSAGES, flag_of, is_empty, is_list, plain, text_of, written_messages
from data_utils.examples.columns import Column, ColumnMapping, Values
from data_utils.examples.conversation import Dialogue, Example, Turn, within_limit
from data_utils.examples.labels import VETO_ROLES, are_verdicts, as_unwanted, is_zero, verdict_of
from data_utils.examples.messages import is_message, message_turns, parts_text
from data_utils.examples.preferences import RANKING_ROLES, Ranked, ranked, without_turn_lists
from data_utils.examples.prompts import ColumnNames, make_example
from data_utils.examples.refused_columns import check_column
from data_utils.examples.tools import tool_schemas, tools_to_list

_DIALOGUE_ROLES = ("messages", "prompt", "chosen", "rejected", "answer_a", "answer_b")
_MAIN_ROLES = ("messages", "prompt", "text", "chosen", "answer_a")


class Shape:
    """How to read every row that has these columns. `mapping` is None for a named data set, which needs no checks.

    `for_model` is false where rows are only compared, so that those with "choices" or "images" can still be read.
    """

    def __init__(
        self, names: Sequence[str], roles: Mapping[str, Column], mapping: ColumnMapping | None, for_model: bool = False
    ) -> None:
        self.names = names
        self.main = next(roles[role] for role in _MAIN_ROLES if role in roles)
        self.roles = roles
        self._mapping = mapping
        self._unsupported = mapping.unsupported(names, roles) if mapping and for_model else []
        self._dialogue_role = next((role for role in _MAIN_ROLES if role in roles), "")
        self._labels = ColumnNames(
            str(self.main),
            str(roles.get("chosen", roles.get("answer_a", roles.get("messages", "chosen")))),
            str(roles.get("rejected", roles.get("answer_b", "rejected"))),
        )
        self._is_ranked = bool(roles.keys() & RANKING_ROLES)
        self._is_arena = plain(str(roles.get("score_a"))) == "winner_model_a"
        self._has_opening = bool(roles.keys() & {"system", "history"})
        self._has_answer_columns = bool(roles.keys() & ANSWER_ROLES)
        self._vetoes = [role for role in VETO_ROLES if role in roles]
        self._remarks = [
            f"an answer whose {quoted(roles[role])} is 0 or false is left out, and other values change nothing"
            for role in self._vetoes
        ]
        answer_name = plain(str(roles.get("chosen")))
        self._may_be_reference = answer_name in ("answer", "solution") and "rejected" not in roles
        # Only its name suggests that a "label" judges the answer, unless it stands beside a "completion" as in KTO.
        is_mapped = mapping is None or "desirable" in mapping.mapped(names)
        self.guesses_label = plain(str(roles.get("desirable"))) == "label" and not is_mapped
        self._label_must_be_flag = not self.guesses_label or answer_name == "completion"
        # A lone answer stays among the other columns: for a reward function it is the reference.
        spent = [self.main, *(roles.get(role) for role in ("chosen", "rejected") if "rejected" in roles)]
        self._other_columns = [name for name in names if Column(name) not in spent]

    def __str__(self) -> str:
        used = {column.name for column in self.roles.values()}
        others = [name for name in self.names if name not in used]
        text = printable(" ".join(f"{role}={column}" for role, column in self.roles.items()))
        unused = [f"not trained on: {listed(others)}"] if others else []
        return "; ".join([f"read as {'plain text, ' if 'text' in self.roles else ''}{text}", *self._remarks, *unused])

    def with_label_settled(self, rows: Iterable[Mapping[str, Any]]) -> "Shape":
        """The shape for a table whose first rows show whether its "label" judges the answers, or is something else."""
        label = self.roles["desirable"]
        answer = self.roles.get("chosen", self.main)
        labelled = [(row.get(label.name), row.get(answer.name)) for row in rows]
        roles = dict(self.roles)
        if not are_verdicts(labelled, self._label_must_be_flag):
            del roles["desirable"]
        shape = Shape(self.names, roles, self._mapping, for_model=True)
        shape._label_must_be_flag = True
        if "desirable" not in roles and any(flag_of(value) is False for value, _ in labelled):
            shape._remarks.append(
                f"{quoted(label)} looks like a class, so answers with 0 or false are trained too "
                f"(--data_columns desirable={label} leaves them out)"
            )
        return shape

    def example(self, row: Mapping[str, Any], tidy: Callable[[Values], Values] | None = None) -> Example:
        """`tidy` may mend the row's values first."""
        values = {role: column.read(row) for role, column in self.roles.items()}
        for role, value in values.items():
            if isinstance(value, str) and WRITTEN_MESSAGES.match(value) and role in _DIALOGUE_ROLES:
                values[role] = written_messages(value)
        if tidy:
            values = tidy(values)
        if self._is_arena:
            values = without_turn_lists(values)
        if "text" in values:
            example = within_limit(Example((), text=self._text(values, "text")))
        else:
            example = self._conversation(values)
        for name in self._unsupported:
            check_column(name, row[name], example)
        dialogue = values.get(self._dialogue_role)
        as_messages = not isinstance(dialogue, str) and (is_list(dialogue) or isinstance(dialogue, Mapping))
        columns = {name.strip(): row[name] for name in self._other_columns}
        return example._replace(columns=columns, as_messages=as_messages) if columns or as_messages else example

    def _conversation(self, values: Values) -> Example:
        verdict = ranked(values, self.roles) if self._is_ranked else None
        chosen = verdict.chosen if verdict else values.get("chosen")
        rejected = verdict.rejected if verdict else values.get("rejected")
        if self._may_be_reference and _is_reference(chosen):
            chosen = None
        prompt = self._prompt(values)
        if "messages" in values:
            prompt, chosen = self._without_last_answer(prompt, chosen)
        label = self._label(values["desirable"]) if "desirable" in values else None
        is_unwanted = label is False
        if self._vetoes and any(is_zero(values[role]) for role in self._vetoes):
            is_unwanted = True
        if "weight" in values and is_zero(values["weight"]):
            label = None  # the row is to teach nothing, not even what to avoid
        example = make_example(prompt, None if is_unwanted else chosen, rejected, self._labels)
        if is_unwanted:
            with suppress(DataError):  # only KTO needs this answer, so it cannot make the row bad
                example = make_example(prompt, chosen, None, self._labels)
        if self._has_answer_columns:
            example = with_answer_columns(example, values, self.roles)
        if example.chosen is None and "messages" in values and "chosen" not in values:
            example = example._replace(unanswered=any(turn.role == "assistant" for turn in example.prompt))
        if not example.prompt and example.chosen_text and not values.keys() & {"prompt", "messages"}:
            raise DataError(
                f"no prompt was found among the columns {listed(self.names)}, and {quoted(self.main)} is not a whole "
                "dialogue. Name it with --data_columns prompt=COLUMN"
            )
        if self._has_opening and (opening := self._opening(values, example.prompt)):
            example = within_limit(example._replace(prompt=opening + example.prompt))
        if "tools" in values or isinstance(values.get(self._dialogue_role), dict):
            example = self._with_tools(example, values)
        if verdict:
            example = _with_verdict(example, verdict)
        if label is not None:
            example = example._replace(label=label)
        return as_unwanted(example) if is_unwanted else example

    def _without_last_answer(self, messages: Any, chosen: Any) -> tuple[Dialogue, Any]:
        """A dialogue's own last turn is the answer, unless a column has one to take its place."""
        turns = message_turns(messages, self._labels.prompt)
        if not turns or turns[-1].role != "assistant":
            return turns, chosen
        if len(turns) > 1 and turns[-2].role == "assistant":
            raise DataError(f"{quoted(self.main)} ends with two messages of the assistant's. Join them")
        return turns[:-1], turns[-1:] if chosen in (None, "") else chosen

    def _label(self, cell: Any) -> bool | None:
        advice = "If it is something else, pass --data_columns desirable="
        return verdict_of(cell, self.roles["desirable"].name, advice if self._label_must_be_flag else None)

    def _with_tools(self, example: Example, values: Values) -> Example:
        """They are in a column, or beside the messages as in OpenAI's preference format."""
        if self._mapping and "tools" in self._mapping.unfilled:
            return example
        given = values.get("tools")
        column = str(self.roles.get("tools"))
        if is_empty(given) and isinstance(request := values.get(self._dialogue_role), dict):
            given = request.get("tools") or request.get("functions")
            column = f"{self.main}.tools"
        try:
            tools = tools_to_list(tool_schemas(given), example.prompt)
        except DataError as error:
            raise DataError(f"{quoted(column)} {error} (--data_columns tools= ignores it)") from None
        return within_limit(example._replace(tools=tools)) if tools else example

    def _text(self, values: Values, role: str) -> str:
        return (text_of(values[role], str(self.roles[role])) or "") if role in values else ""

    def _prompt(self, values: Values) -> Any:
        prompt = values.get("messages", values.get("prompt"))
        if (
            not isinstance(prompt, str) and isinstance(prompt, Mapping) and "messages" in prompt
        ):  # OpenAI's preference format
            prompt = prompt["messages"]
        if "messages" in values and not is_list(prompt):
            if prompt not in (None, "", "[]"):
                raise DataError(f"{quoted(self.main)} must be a list of messages; in a table, written as JSON")
            return []
        if "context" not in values:
            return prompt
        passages = values["context"]
        if isinstance(passages, list) and all(isinstance(passage, str) for passage in passages):
            context = "\n\n".join(text_of(passage, "context") or "" for passage in passages)
        else:
            context = self._text(values, "context")
        if context.strip():
            if is_list(prompt):
                raise DataError(f"{quoted(self.roles['context'])} cannot be added to a prompt that is a dialogue")
            instruction = self._text(values, "prompt")
            return f"{instruction}\n\n{context}" if instruction.strip() else context
        return prompt

    def _opening(self, values: Values, prompt: Dialogue) -> Dialogue:
        """The turns that come ahead of the prompt: a system column, and earlier questions with their answers."""
        if not any(turn.content.strip() for turn in prompt):
            return ()
        parts = values.get("system")
        system = parts_text(parts, str(self.roles["system"])) if is_list(parts) else self._text(values, "system")
        turns = [Turn("system", system)] if system.strip() and prompt[0].role != "system" else []
        if history := values.get("history"):
            column = str(self.roles["history"])
            if isinstance(history, str) or not is_list(history):
                raise DataError(
                    f"{quoted(column)} must be a list of [question, answer] pairs (--data_columns history= ignores it)"
                )
            messages: list[Any] = []
            for entry in history:
                if is_list(entry) and len(entry) == 2:
                    texts = [text_of(text, column) or "" for text in entry]
                    messages += [Turn("user", texts[0]), Turn("assistant", texts[1])]
                else:
                    messages.append(entry)
            turns += message_turns(messages, column)
        return tuple(turns)


def _is_reference(answer: Any) -> bool:
    """Whether an answer is for a reward function alone, as a list of aliases is."""
    if isinstance(answer, str):
        return False
    if isinstance(answer, Mapping):
        return not is_message(answer)
    return is_list(answer) and not any(map(is_message, answer))


def _with_verdict(example: Example, verdict: Ranked) -> Example:
    if verdict.both_bad:
        example = as_unwanted(example)
    return example._replace(tied=True) if verdict.tied else example
