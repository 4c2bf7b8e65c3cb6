"""`d3rlhf chat`: a line in, an answer out. Standard output gets the answers and nothing else."""

import io
import logging
import secrets
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress

import torch
from transformers import GenerationConfig

from data_utils.errors import harmless
from data_utils.examples.conversation import Example, Turn
from data_utils.tokenization.encoder import Encoder
from data_utils.tokenization.prompts import PromptRenderer
from data_utils.tokenization.templates import UnrenderableError
from training.config.evaluation import ChatConfig
from training.errors import UserError
from training.evaluation.judge import hardware
from training.models.loading import ModelSource
from training.models.saving import stop_ids
from training.models.seen_prompts import SeenPrompts
from training.trainer.data.lengths import answer_limit

logger = logging.getLogger(__name__)
_INCOMPLETE = "\ufffd"


class Conversation:
    """Constructing one makes every check that needs no weights, and then loads them."""

    def __init__(self, config: ChatConfig) -> None:
        self._config = config
        self._source = source = ModelSource.of(config, "model_name_or_path")
        self._format = source.chat_format(config)
        self._render = PromptRenderer(self._format)
        self._encoder = Encoder(self._format)
        self._context = config.max_seq_len or source.context
        if self._context > source.position_limit:
            raise UserError(f"{source.name} has only {source.position_limit} positions. Lower --max_seq_len.")
        taught = (SeenPrompts.of(source.name) or SeenPrompts()).answer_tokens
        self._answer_limit = config.max_answer_seq_len or min(answer_limit(taught), self._context // 2)
        if self._answer_limit >= self._context:
            raise UserError(f"--max_answer_seq_len leaves no room in a context of {self._context} tokens. Lower it.")
        system = (config.system or "").encode(errors="replace").decode()
        self._system = [Turn("system", system)] if system else []
        self.turns: list[Turn] = []
        if system and len(self._prompt([Turn("user", "a")])) >= self._context:
            raise UserError(f"--system fills the whole context of {self._context} tokens. Shorten it.")
        dtype, self._device = hardware(config)
        self._model = source.load_language_model(dtype).to(self._device)

    def reply(self, message: str) -> None:
        """Prints the answer as it is sampled. After Ctrl-C, the part that was shown stays in the conversation."""
        turns, prompt = self._fitted([*self.turns, Turn("user", message)])
        stops = stop_ids(self._model, self._format)
        room = min(self._answer_limit, self._context - len(prompt))
        stream = TextStream(self._format.decode, stops, lambda text: print(harmless(text), end="", flush=True))
        config = self._config
        ids = torch.tensor([prompt], device=self._device)
        sampling = {"do_sample": True, "temperature": config.temperature, "top_p": config.top_p, "top_k": 0}
        generation = GenerationConfig(
            max_new_tokens=room, eos_token_id=stops, pad_token_id=stops[0], **(sampling if config.temperature else {})
        )
        try:
            with self._model.generating_with(generation):
                self._model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), streamer=stream)
        except RuntimeError as error:
            if "probability tensor" not in str(error):
                raise
            raise UserError(f"The outputs of {self._source.name} are not finite. Try --dtype fp32.") from None
        finally:
            self.turns = [*turns, self._format.turn_of(stream.text)]
            print(flush=True)
        if not stream.stopped:
            limit = "--max_answer_seq_len" if room == self._answer_limit else "the context is full"
            logger.info("(cut off after %d tokens: %s)", room, limit)

    def _fitted(self, turns: list[Turn]) -> tuple[list[Turn], list[int]]:
        """Drops as few of the oldest exchanges as leave room for a whole answer. The new message is never cut."""
        for dropped in range(0, len(turns), 2):
            if len(prompt := self._prompt(turns[dropped:])) + self._answer_limit <= self._context:
                break
        if len(prompt) >= self._context:
            raise UserError(
                f"That message takes {len(prompt)} tokens, and the context holds {self._context}. Shorten it."
            )
        if dropped:
            logger.info("(the context is full, so the %d oldest turns are dropped)", dropped)
        return turns[dropped:], prompt

    def _prompt(self, turns: list[Turn]) -> list[int]:
        try:
            return self._encoder.ids([self._render(Example((*self._system, *turns), as_messages=True)).text])[0]
        except UnrenderableError as error:
            advice = "Leave --system out." if self._system and not self.turns else "/clear starts a new one."
            raise UserError(
                f"The chat template of {self._source.name} refuses this conversation ({error}). {advice}"
            ) from None


def run_chat(config: ChatConfig) -> None:
    """Answers the lines of standard input until it ends."""
    conversation = Conversation(config)
    at_terminal = sys.stdin.isatty()
    torch.manual_seed(secrets.randbits(63) if config.seed is None else config.seed)
    if at_terminal:
        logger.info("Ctrl-C stops an answer, /clear starts a new conversation, and Ctrl-D or /exit leaves.")
    for message in _messages(at_terminal):
        if message == "/clear":
            conversation.turns = []
            logger.info("(a new conversation)")
            continue
        try:
            conversation.reply(message)
        except (KeyboardInterrupt, UserError) as error:
            if not at_terminal:  # the lines that follow count on this answer
                raise
            logger.info("(%s)", str(error) or "stopped")


def _messages(at_terminal: bool) -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    edits = at_terminal and sys.stdout.isatty()
    if edits:
        with suppress(ImportError):
            import readline  # noqa: F401 (gives `input` line editing and a history)
    while True:
        if at_terminal and not edits:
            print("\nYou: ", end="", file=sys.stderr, flush=True)
        try:
            message = input("\nYou: " if edits else "").removeprefix("\ufeff").strip()
        except (EOFError, KeyboardInterrupt) as ending:
            print(end="\n" if at_terminal else "", file=sys.stderr)
            if isinstance(ending, KeyboardInterrupt):
                raise
            return
        if message == "/exit":
            return
        if message:
            yield message


class TextStream:
    """A streamer for Transformers' `generate`. It holds a token back until its character is whole."""

    def __init__(
        self, decode: Callable[[list[int]], str], stop_ids: Collection[int], show: Callable[[str], None]
    ) -> None:
        self._decode = decode
        self._stop_ids = stop_ids
        self._show = show
        self._ids: list[int] = []
        # Tokens are decoded after those shown last, since a tokenizer may drop the space that starts a text.
        self._context = self._shown = 0
        self._has_seen_prompt = self.stopped = False
        self.text = ""

    def put(self, ids: torch.Tensor) -> None:
        """`generate` gives the prompt first, and then each new token."""
        if not self._has_seen_prompt:
            self._has_seen_prompt = True
        elif (token := int(ids[0])) in self._stop_ids:
            self.stopped = True
        else:
            self._ids.append(token)
            if (new := self._unshown()) and not new.endswith(_INCOMPLETE):
                self._emit(new)

    def end(self) -> None:
        """A character that the limit has cut in two is left out."""
        self._emit(self._unshown().rstrip(_INCOMPLETE))

    def _unshown(self) -> str:
        before = self._decode(self._ids[self._context : self._shown])
        return self._decode(self._ids[self._context :])[len(before) :]

    def _emit(self, new: str) -> None:
        new = new if self._shown else new.removeprefix(" ")  # that space belongs to the format
        self._context = self._shown
        self._shown = len(self._ids)
        self.text += new
        self._show(new)
