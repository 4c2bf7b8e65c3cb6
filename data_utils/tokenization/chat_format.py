"""Renders dialogues in a model's format and finds each turn in the text."""

import hashlib
import json
import re
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError

from data_utils.errors import DataError
from data_utils.examples.conversation import Dialogue, Turn

Span = tuple[int, int]

_MARKER_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message['role'] == 'user' %}{{ '\\n\\nHuman: ' }}"
    "{% elif message['role'] == 'assistant' %}{{ '\\n\\nAssistant: ' }}"
    "{% elif not loop.first %}{{ '\\n\\n' }}{% endif %}"
    "{{ message['content'] }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '\\n\\nAssistant:' }}"
    "{% elif messages[-1]['role'] == 'assistant' %}{{ STOP }}{% endif %}"
)
# Private-use characters stand in for the turns' text, which shows what the template puts around it.
_PLACEHOLDER = "\ue000{}\ue001"
_PLACEHOLDER_PATTERN = re.compile(_PLACEHOLDER.format(r"(\d+)"))


class UnrenderableError(Exception):
    """The template refuses this dialogue, or loses one of its turns."""


class Rendered(NamedTuple):
    text: str
    contents: list[Span]  # where each turn's own text lies
    turns: list[Span]  # the same, widened for assistant turns to all that the model has to generate


class ChatFormat:
    """A tokenizer with one chat template and the single token that ends an answer.

    The `Human:`/`Assistant:` markers are a chat template too, so a saved model carries either format the same way.
    """

    def __init__(self, tokenizer: Any, prompt_format: str = "auto", stop_token: str | None = None) -> None:
        if not tokenizer.is_fast:
            raise DataError(
                f"{type(tokenizer).__name__} gives no character offsets, which are needed to find the answers. "
                "Use a model whose tokenizer is backed by the `tokenizers` library."
            )
        self.tokenizer = tokenizer
        self.template = _choose_template(tokenizer, prompt_format, stop_token)
        self._has_markers = self.template.removeprefix("{{ bos_token }}") == _MARKER_TEMPLATE.replace(
            "STOP", "eos_token"
        )
        self._frames: dict[tuple[tuple[str, ...], bool], list[str]] = {}
        try:
            cue = "".join(self._frame(("user",), cue=True)[1:])
            _, before_answer, after_answer = self._frame(("user", "assistant"), cue=False)
        except UnrenderableError as error:
            raise DataError(
                f"The chat template cannot render a question and its answer ({error}). "
                "Use --prompt_format human_assistant."
            ) from None
        self._answer_opening = before_answer.removeprefix(cue) if before_answer.startswith(cue) else ""
        self._answer_closing, self.stop_token = _closing(tokenizer, after_answer)
        self.after_stop = (
            after_answer.removeprefix(self._answer_closing) if self._answer_closing in after_answer else ""
        )
        self.stop_id: int = tokenizer.convert_tokens_to_ids(self.stop_token)
        # Plain text has no template, as in pre-training: only these ids around it.
        self.text_opening: list[int] = [tokenizer.bos_token_id] if _adds_bos(tokenizer) else []
        self.text_closing: list[int] = [self.stop_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id]
        if stop_token not in (None, self.stop_token):
            raise DataError(f"The chat template ends answers with {self.stop_token}, so {stop_token} cannot be used.")

    @cached_property
    def id_limit(self) -> int:
        return max(self.tokenizer.get_vocab().values()) + 1

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that decides the token ids. It survives saving and loading the tokenizer."""
        backend = json.loads(self.tokenizer.backend_tokenizer.to_str())
        parts = [backend[name] for name in ("model", "normalizer", "pre_tokenizer", "added_tokens")]
        frame = self._frame(("user", "assistant"), cue=False)
        identity = json.dumps(
            [parts, self.template, frame, self.stop_id, self.text_opening, self.text_closing], sort_keys=True
        )
        return hashlib.sha256(identity.encode()).hexdigest()

    def render(self, prompt: Dialogue, answer: str | None) -> Rendered:
        """A prompt with its answer, up to the stop token; without one, up to the assistant's cue."""
        cue = answer is None
        dialogue = prompt if answer is None else (*prompt, Turn("assistant", answer))
        frame = self._frame(tuple([turn.role for turn in dialogue]), cue)
        if self._has_markers:
            text, contents = _fill(frame, dialogue)
        else:
            text = self._apply(dialogue, cue)
            contents = _find_contents(text, dialogue, frame)
        if not cue:
            text = text[: contents[-1][1]] + self._answer_closing
        turns = [
            self._widen(text, *span) if turn.role == "assistant" else span
            for turn, span in zip(dialogue, contents, strict=True)
        ]
        return Rendered(text, contents, turns)

    def _widen(self, text: str, start: int, end: int) -> Span:
        opening = len(self._answer_opening) if text.endswith(self._answer_opening, 0, start) else 0
        closing = len(self._answer_closing) if text.startswith(self._answer_closing, end) else 0
        return start - opening, end + closing

    def _frame(self, roles: tuple[str, ...], cue: bool) -> list[str]:
        """The template's own text before, between and after turns with these roles."""
        if (roles, cue) not in self._frames:
            dialogue = tuple(Turn(role, _PLACEHOLDER.format(index)) for index, role in enumerate(roles))
            pieces = _PLACEHOLDER_PATTERN.split(self._apply(dialogue, cue))
            if pieces[1::2] != [str(index) for index in range(len(roles))]:
                raise UnrenderableError("it leaves out or repeats a turn")
            self._frames[roles, cue] = pieces[::2]
        return self._frames[roles, cue]

    def _apply(self, dialogue: Dialogue, cue: bool) -> str:
        messages = [turn._asdict() for turn in dialogue]
        try:
            return self.tokenizer.apply_chat_template(
                messages, chat_template=self.template, add_generation_prompt=cue, tokenize=False
            )
        except TemplateError as error:
            raise UnrenderableError(str(error)) from None


def _choose_template(tokenizer: Any, prompt_format: str, stop_token: str | None) -> str:
    if prompt_format not in ("auto", "human_assistant", "chat_template"):
        raise DataError(f"--prompt_format is auto, human_assistant or chat_template, not {prompt_format}.")
    if prompt_format != "human_assistant" and tokenizer.chat_template:
        return tokenizer.get_chat_template()
    if prompt_format == "chat_template":
        raise DataError("This tokenizer has no chat template. Use --prompt_format human_assistant or auto.")
    if stop_token is not None and stop_token not in tokenizer.get_added_vocab():
        raise DataError(f"{stop_token} is not a special token of this tokenizer, so it cannot end an answer.")
    stop = "eos_token" if stop_token in (None, tokenizer.eos_token) else json.dumps(stop_token)
    return ("{{ bos_token }}" if _adds_bos(tokenizer) else "") + _MARKER_TEMPLATE.replace("STOP", stop)


def _adds_bos(tokenizer: Any) -> bool:
    return tokenizer.encode("a")[0] == tokenizer.bos_token_id


def _closing(tokenizer: Any, after_answer: str) -> tuple[str, str]:
    """The text that follows an answer up to and with its stop token, and that token."""
    found = [token for token in tokenizer.get_added_vocab() if token.strip() and token in after_answer]
    if found:
        stop = min(found, key=lambda token: (after_answer.index(token), -len(token)))
        return after_answer[: after_answer.index(stop) + len(stop)], stop
    if tokenizer.eos_token is None:
        raise DataError("This tokenizer has no token to end an answer with. Set its eos_token and save it again.")
    return tokenizer.eos_token, tokenizer.eos_token


def _fill(frame: list[str], dialogue: Dialogue) -> tuple[str, list[Span]]:
    """What a template gives that copies every turn as it is, without the cost of running it."""
    text, spans = frame[0], []
    for turn, after in zip(dialogue, frame[1:], strict=True):
        spans.append((len(text), len(text) + len(turn.content)))
        text += turn.content + after
    return text, spans


def _find_contents(text: str, dialogue: Dialogue, frame: list[str]) -> list[Span]:
    spans, cursor = [], 0
    for turn, before, after in zip(dialogue, frame, frame[1:], strict=False):
        framed = text.startswith(before, cursor)
        start = cursor + len(before) if framed else text.find(turn.content.strip(), cursor)
        # Templates may trim or rewrite a turn; then the frame that follows shows where it ends.
        whole = next((form for form in (turn.content, turn.content.strip()) if text.startswith(form, start)), None)
        cursor = start + len(whole) if whole is not None else text.find(after, start)
        if start < 0 or cursor < 0:
            raise UnrenderableError("it rewrites a turn beyond recognition")
        spans.append((start, cursor))
    return spans
