"""A tokenizer with its chat template: the tokens that end an answer, and what identifies the two together."""

import hashlib
import json
import math
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import Any

from data_utils.errors import DataError
from data_utils.examples.conversation import Tools, Turn
from data_utils.tokenization.control_tokens import ENDS_OF_TEXT, ControlTokens, pattern_of
from data_utils.tokenization.probes import ANSWER, FOLLOW_UP, QUESTION, RESULT, SYSTEM, Probes, shape_of
from data_utils.tokenization.templates import Template, TemplateOptions, UnrenderableError, adds_bos

_AS_THE_MODEL_HAS_IT = TemplateOptions()
_ANY_DAY = datetime(2000, 1, 1)


class ChatFormat:
    """`stop_token` chooses the end of an answer in the marker format. The model has `embedded` tokens' embeddings.

    With `tools`, every prompt has those in place of its own, and a template that has no place for them is given one.
    """

    def __init__(
        self,
        tokenizer: Any,
        options: TemplateOptions = _AS_THE_MODEL_HAS_IT,
        stop_token: str | None = None,
        embedded: float = math.inf,
        tools: Tools = (),
    ) -> None:
        if not tokenizer.is_fast:
            raise DataError(
                f"{type(tokenizer).__name__} gives no character offsets, which are needed to find the answers. "
                "Use a model whose tokenizer is backed by the `tokenizers` library."
            )
        self.tokenizer = tokenizer
        self.template = Template(tokenizer, options, stop_token)
        self.probes = probes = _probed(self.template)
        self._added = pattern_of(token for token in tokenizer.get_added_vocab() if token.strip())
        self.embedded = embedded
        # What follows an answer's last word, up to and with its stop token.
        self.closing, self.stop_token = self._closing()
        self.stop_id: int = tokenizer.convert_tokens_to_ids(self.stop_token)
        if stop_token not in (None, self.stop_token):
            raise DataError(f"The chat template ends answers with {self.stop_token}, so {stop_token} cannot be used.")
        self.tools = tools
        if tools and not (
            probes.shows_tools and all(each in probes.with_result for each in ("CallProbe", RESULT.content))
        ):
            self.template.add_tools(SYSTEM.content in probes.attempt((SYSTEM, QUESTION), True), self.stop_token)
            self.probes = Probes(self.template)
        self.after_stop = probes.after_answer.partition(self.closing)[2]
        # Plain text has no template, as in pre-training: only these ids around it.
        self.text_opening: list[int] = [tokenizer.bos_token_id] if adds_bos(tokenizer) else []
        self.text_closing: list[int] = [self.stop_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id]
        self.is_date_fixed = False
        self.hashed_date = _ANY_DAY  # release 0.1.0 hashed the day on which it ran

    @cached_property
    def serialized(self) -> str:
        """The tokenizer's JSON."""
        return str(self.tokenizer.backend_tokenizer.to_str())

    @cached_property
    def id_limit(self) -> int:
        """One more than the largest id."""
        return max(self.tokenizer.get_vocab().values()) + 1

    @cached_property
    def stop_ids(self) -> list[int]:
        """The stop token, and that of a tool call if it is another."""
        call = self.probes.after_call
        tokens = self._added.findall(self.ended(call, has_calls=True)) if call else []
        return list(dict.fromkeys(self.tokenizer.convert_tokens_to_ids([self.stop_token, *tokens[-1:]])))

    @cached_property
    def control(self) -> ControlTokens:
        attempt = self.probes.attempt
        plain = [attempt((QUESTION, ANSWER, FOLLOW_UP), True), attempt((SYSTEM, QUESTION, ANSWER), False)]
        frames = [*plain, self.probes.after_answer, *self.tokenizer.convert_ids_to_tokens(self.stop_ids)]
        mentions = [self.template.bare, self.probes.with_result]
        system_prompt = self.template.defaults.system_prompt or "\0"
        return ControlTokens(self.tokenizer, " ".join(frames).replace(system_prompt, ""), " ".join(mentions))

    @property
    def fingerprint(self) -> str:
        """Of the tokenizer and the template. It survives saving them; checkpoints hold it, so it must stay."""
        turns = (Turn("user", "\ue0000\ue001"), Turn("assistant", "\ue0001\ue001"))
        frame = re.split("\ue000.\ue001", self.probes.render(turns, False, strftime_now=self.hashed_date.strftime))
        ending = self.tokenizer.convert_tokens_to_ids([*self._added.findall(frame[-1]), self.tokenizer.eos_token][0])
        digest = _vocabulary_hash(self.serialized).copy()
        digest.update(
            json.dumps([self.template.source, frame, ending, self.text_opening, self.text_closing])[1:].encode()
        )
        return digest.hexdigest()

    @property
    def cache_key(self) -> list[object]:
        """What else decides a row's tokens."""
        key = [self.template.tool_source, list(self.control.stand_ins), min(self.embedded, self.id_limit)]
        return [*key, self.tools] if self.tools else key

    @property
    def date(self) -> str | None:
        """The time that the template prints as today's, if it does."""
        return self.template.now.isoformat() if self.template.prints_date else None

    def fix_date(self, date: datetime) -> None:
        """For a run that goes on: its rows stay those of the day on which they were made."""
        self.template.now = date
        self.is_date_fixed = True

    def ended(self, text: str, has_calls: bool) -> str:
        """The text of a dialogue's last answer, up to and with the token that stops it."""
        after_answer = self.probes.after_answer
        if after_answer.strip():
            if text.endswith(after_answer):
                return text.removesuffix(after_answer) + self.closing
            last = [*self._added.finditer(text)][-1:]
            return text.rstrip() if last and last[0].end() == len(text.rstrip()) else text + self.stop_token
        return text.removesuffix(after_answer) + (self._before_result if has_calls else self.closing)

    def without_stop(self, text: str) -> str:
        """An answer that brings its own stop token must not get two."""
        kept = len(text)
        end = len(text.rstrip())
        # By position, as a copy for each token would take minutes on a text that repeats it without end.
        while text.endswith(self._endings, 0, end):
            end = kept = end - len(next(ending for ending in self._endings if text.endswith(ending, 0, end)))
            while end and text[end - 1].isspace():
                end -= 1
        return text if kept == len(text) else text[:kept]

    def decode(self, ids: Sequence[int]) -> str:
        """An answer's text. Role markers are left out, and the special tokens that it may have been taught are not."""
        shown = [token for token in ids if token not in self._unshown_ids]
        return str(self.tokenizer.decode(shown, clean_up_tokenization_spaces=False))

    def turn_of(self, text: str) -> Turn:
        """A decoded answer, less what the template makes the model write before its reasoning and its content."""
        plain, before_reasoning, after_reasoning = self.probes.channels
        if before_reasoning and text.startswith(before_reasoning):
            reasoning, _, content = text.removeprefix(before_reasoning).partition(after_reasoning)
            return Turn("assistant", content, reasoning)
        return Turn("assistant", text.removeprefix(plain or " "))  # the readers, too, take one space for the format's

    @cached_property
    def _endings(self) -> tuple[str, ...]:
        stops = self.tokenizer.convert_ids_to_tokens(self.stop_ids)
        others = [token for token in ENDS_OF_TEXT if self._added.fullmatch(token)]
        return tuple(filter(None, (self.closing.strip(), *stops, self.tokenizer.eos_token, *others)))

    @cached_property
    def _unshown_ids(self) -> set[int]:
        within_answers = "".join(self.probes.channels)
        markers = [token for token in self.control.special_markers if token not in within_answers]
        return set(self.tokenizer.convert_tokens_to_ids(markers))

    @cached_property
    def _before_result(self) -> str:
        """Where a template closes no turn, a call ends with the token that opens its result."""
        following = self.probes.after_answered_call.removeprefix(self.probes.after_call)
        return self._leading_token(following) or self.closing

    def _leading_token(self, text: str) -> str:
        """The text up to and with the added token that it starts with."""
        found = self._added.match(text, len(text) - len(text.lstrip()))
        return text[: found.end()] if found else ""

    def _closing(self) -> tuple[str, str]:
        probes = self.probes
        eos = self.tokenizer.eos_token
        if tokens := list(self._added.finditer(probes.after_answer)):
            # Tokens that come only at a dialogue's end are not the answer's, nor is a cue that is written unasked.
            own = list(takewhile(lambda found: probes.between_turns.startswith(found.string[: found.end()]), tokens))
            if not own or (probes.cue and probes.after_answer.endswith(probes.cue)):
                own = tokens[:1]
            stop = next((found for found in own if found[0] == eos), own[-1])
            return probes.after_answer[: stop.end()], stop[0]
        # Where a template closes no turn, the model stops by opening the user's.
        if not probes.after_answer.strip() and (opener := self._leading_token(probes.between_turns)):
            return opener, opener.strip()
        if eos is None:
            raise DataError("This tokenizer has no token to end an answer with. Set its eos_token and save it again.")
        return eos, eos


@lru_cache(maxsize=1)
def _vocabulary_hash(serialized: str) -> "hashlib._Hash":
    """It takes as long as a thousand rows, and each phase and stage asks for the same one."""
    backend = json.loads(serialized)
    parts = [backend[name] for name in ("model", "normalizer", "pre_tokenizer", "added_tokens")]
    return hashlib.sha256(f"[{json.dumps(parts, sort_keys=True)}, ".encode())


def _probed(template: Template) -> Probes:
    has_system = bool(template.defaults.system_prompt)
    try:
        probes = Probes(template)
        if has_system and probes.lost(shape_of((SYSTEM, QUESTION)), True, False):
            raise UnrenderableError("it leaves out the system turn")
    except UnrenderableError as error:
        given = " after --system_prompt" if has_system else ""
        advice = "Leave that out, or give" if has_system else "Use --prompt_format human_assistant, or give"
        raise DataError(
            f"The chat template cannot render a question and its answer{given} ({error}). "
            f"{advice} another with --chat_template FILE."
        ) from None
    return probes
