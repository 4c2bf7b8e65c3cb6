"""A dialogue -> text -> ids: applies the model's chat template, and finds each turn in the text and in the tokens."""

import hashlib
import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError
from tokenizers import Encoding, Tokenizer

from data_utils.errors import DataError
from data_utils.examples.conversation import Dialogue, Tools, Turn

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
# So much must agree ahead of a seam, for two runs of tokens to be joined there.
_CONTEXT_TOKENS = 2
_CONTEXT_CHARACTERS = 40


class UnrenderableError(Exception):
    """The template refuses this dialogue, or loses one of its turns."""


class Rendered(NamedTuple):
    """A dialogue as the chat template writes it."""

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
        markers = _MARKER_TEMPLATE.replace("STOP", "eos_token")
        self._has_markers = self.template.removeprefix("{{ bos_token }}") == markers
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
        self.after_stop = after_answer.partition(self._answer_closing)[2]
        self.stop_id: int = tokenizer.convert_tokens_to_ids(self.stop_token)
        # Plain text has no template, as in pre-training: only these ids around it.
        self.text_opening: list[int] = [tokenizer.bos_token_id] if _adds_bos(tokenizer) else []
        self.text_closing: list[int] = [self.stop_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id]
        if stop_token not in (None, self.stop_token):
            raise DataError(f"The chat template ends answers with {self.stop_token}, so {stop_token} cannot be used.")

    @cached_property
    def id_limit(self) -> int:
        """One more than the largest id."""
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

    def render(self, prompt: Dialogue, answer: str | None, tools: Tools = ()) -> Rendered:
        """A prompt with its answer, up to the stop token; without one, up to the generation prompt, or cue."""
        cue = answer is None
        dialogue = prompt if answer is None else (*prompt, Turn("assistant", answer))
        roles = tuple([turn.role for turn in dialogue])
        frame = self._frame(roles, cue)
        if tools:
            without_tools = frame
            frame = self._new_frame(roles, cue, tools)
            if frame == without_tools:
                raise UnrenderableError("it has no place for tools")
        if self._has_markers:
            text, contents = _fill(frame, dialogue)
        else:
            text = self._apply(dialogue, cue, tools)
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
            self._frames[roles, cue] = self._new_frame(roles, cue, ())
        return self._frames[roles, cue]

    def _new_frame(self, roles: tuple[str, ...], cue: bool, tools: Tools) -> list[str]:
        dialogue = tuple(Turn(role, _PLACEHOLDER.format(index)) for index, role in enumerate(roles))
        pieces = _PLACEHOLDER_PATTERN.split(self._apply(dialogue, cue, tools))
        if pieces[1::2] != [str(index) for index in range(len(roles))]:
            raise UnrenderableError("it leaves out or repeats a turn")
        return pieces[::2]

    def _apply(self, dialogue: Dialogue, cue: bool, tools: Tools) -> str:
        messages = [turn.message() for turn in dialogue]
        try:
            return self.tokenizer.apply_chat_template(
                messages, list(tools) or None, chat_template=self.template, add_generation_prompt=cue, tokenize=False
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
    text = frame[0]
    spans = []
    for turn, after in zip(dialogue, frame[1:], strict=True):
        spans.append((len(text), len(text) + len(turn.content)))
        text += turn.content + after
    return text, spans


def _find_contents(text: str, dialogue: Dialogue, frame: list[str]) -> list[Span]:
    """Where each turn's own text lies in what the template wrote."""
    spans = []
    cursor = 0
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


class Tokenized:
    """A dialogue's ids. `offset` gives one token's characters, as fetching all would cost several times the ids."""

    def __init__(self, rendered: Rendered, ids: list[int], offset: Callable[[int], Span]) -> None:
        self.ids = ids
        self._rendered = rendered
        self._offset = offset

    def turn(self, index: int) -> Span:
        """The token positions of a turn."""
        start, end = self._rendered.turns[index]
        return self._token_at(start), bisect_left(range(len(self.ids)), end, key=lambda at: self._offset(at)[0])

    def turn_start(self, index: int) -> int:
        return self._token_at(self._rendered.turns[index][0])

    def joined(self, turn: int, other: "Tokenized", other_turn: int, whole: Rendered) -> "Tokenized | None":
        """The tokens of `whole`: ours up to a turn's start, then the other's from one. None unless the seam is clean.

        It is clean if the texts agree, and the same tokens lead up to it on both sides, ending at the same place.
        """
        end = self._rendered.turns[turn][0]
        start = other._rendered.turns[other_turn][0]
        left = self._token_at(end)
        right = other._token_at(start)
        if (
            min(left, right) < _CONTEXT_TOKENS
            or whole.text != self._rendered.text[:end] + other._rendered.text[start:]
            or self.ids[left - _CONTEXT_TOKENS : left] != other.ids[right - _CONTEXT_TOKENS : right]
            or self._offset(left - 1)[1] - end != other._offset(right - 1)[1] - start
        ):
            return None

        def offset(at: int) -> Span:
            if at < left:
                return self._offset(at)
            first, last = other._offset(at - left + right)
            return first + end - start, last + end - start

        return Tokenized(whole, self.ids[:left] + other.ids[right:], offset)

    def _token_at(self, character: int) -> int:
        return bisect_right(range(len(self.ids)), character, key=lambda at: self._offset(at)[1])


class DialogueTokenizer:
    """Turns rendered dialogues into ids, keeping track of the turns. Several threads may share one."""

    def __init__(self, chat_format: ChatFormat) -> None:
        tokenizer = chat_format.tokenizer
        self._serialized = tokenizer.backend_tokenizer.to_str()
        self._backend = self._own_backend()
        self._control = {
            index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        self._control[chat_format.stop_id] = chat_format.stop_token
        self._control_pattern = re.compile("|".join(map(re.escape, self._control.values())))

    def _own_backend(self) -> Tokenizer:
        """A copy, since Transformers leaves its last call's padding and truncation on the one it holds."""
        backend = Tokenizer.from_str(self._serialized)
        backend.no_padding()
        backend.no_truncation()
        return backend

    @cached_property
    def _spelling_backend(self) -> Tokenizer:
        backend = self._own_backend()
        backend.encode_special_tokens = True
        return backend

    def __call__(self, dialogues: Sequence[Rendered]) -> list[Tokenized]:
        # The template has written BOS already, if the model wants one.
        encodings = self._backend.encode_batch([dialogue.text for dialogue in dialogues], add_special_tokens=False)
        search = self._control_pattern.search
        return [
            self._with_control_tokens_spelled(dialogue, encoding)
            if any(search(dialogue.text, start, end) for start, end in dialogue.contents)
            else Tokenized(dialogue, encoding.ids, encoding.token_to_chars)  # type: ignore[arg-type]
            for dialogue, encoding in zip(dialogues, encodings, strict=True)
        ]

    def lengths(self, texts: list[str]) -> list[int]:
        """How many tokens each text has. That needs no offsets, which makes it quicker."""
        return [len(encoding) for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def groups(self, groups: Sequence[Sequence[Rendered]]) -> list[list[Tokenized]]:
        """A group is one prompt with each of its answers. The prompt is tokenised only with the first."""
        pieces = iter(self([piece for first, *others in groups for piece in (first, *map(_answer_alone, others))]))
        results = []
        for _, *others in groups:
            first = next(pieces)
            joined = [first.joined(-1, next(pieces), -1, whole) or self([whole])[0] for whole in others]
            results.append([first, *joined])
        return results

    def _with_control_tokens_spelled(self, dialogue: Rendered, encoding: Encoding) -> Tokenized:
        """A control token that a user wrote becomes ordinary tokens, so that it cannot end or forge a turn."""
        new_ids = []
        new_offsets = []
        spelled: dict[int, list[int]] = {}
        starts = [start for start, _ in dialogue.contents]
        for token, span in zip(encoding.ids, encoding.offsets, strict=True):
            tokens = [token]
            if token in self._control:
                start = dialogue.text.find(self._control[token], *span)
                turn = bisect_right(starts, start) - 1
                if turn >= 0 and start < dialogue.contents[turn][1]:
                    tokens = spelled.get(token) or spelled.setdefault(token, self._as_plain_text(token))
            new_ids += tokens
            new_offsets += [span] * len(tokens)
        return Tokenized(dialogue, new_ids, new_offsets.__getitem__)

    def _as_plain_text(self, control_id: int) -> list[int]:
        def spell(piece: str) -> list[int]:
            # After a line break, SentencePiece puts no space in front of the piece.
            lead = self._spelling_backend.encode("\n", add_special_tokens=False).ids
            whole = self._spelling_backend.encode("\n" + piece, add_special_tokens=False).ids
            return whole[len(lead) :] if whole[: len(lead)] == lead else whole

        text = self._control[control_id]
        ids = spell(text)
        return [token for character in text for token in spell(character)] if control_id in ids else ids


def _answer_alone(dialogue: Rendered) -> Rendered:
    """The last turn, after enough of what precedes it for its tokens to be the same."""
    cut = max(dialogue.turns[-1][0] - _CONTEXT_CHARACTERS, 0)
    contents = [(max(start - cut, 0), end - cut) for start, end in dialogue.contents if end > cut]
    start, end = dialogue.turns[-1]
    return Rendered(dialogue.text[cut:], contents, [(start - cut, end - cut)])
