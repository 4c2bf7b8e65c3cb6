"""The environment's side of an episode: it reads each sampled turn, runs its calls and gives the ids of the results."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch
from torch import Tensor

from data_utils.common.time_limit import in_background
from data_utils.examples.conversation import Example, Turn
from data_utils.tokenization.chat_format import ChatFormat
from data_utils.tokenization.tool_calls import CallParser, ParsedTurn
from data_utils.tokenization.tool_results import ResultEncoder
from data_utils.tokenization.truncation import PromptTokenizer
from training.environments.environment import Environment, Instance, Result
from training.environments.transcript import Transcript
from training.errors import RewardError

logger = logging.getLogger(__name__)

_UNKNOWN_TOOL = "unknown"
_LONGEST_TOKEN = 256  # in characters; a result that cannot fit even so is not tokenised


class Sessions:
    """Starts the episodes of one model. Its `chat_format` has the environment's tools."""

    def __init__(self, environment: Environment, chat_format: ChatFormat, prompt_limit: int) -> None:
        self.environment = environment
        self.chat_format = chat_format
        self.parse = CallParser(chat_format)
        self.encode = ResultEncoder(chat_format)
        self._tokenize = PromptTokenizer(chat_format, prompt_limit)
        self._prompt_limit = prompt_limit
        self._has_warned = False

    def start(self, row: Mapping[str, Any], seed: Sequence[int], count: int) -> list["Session"]:
        """A group. `row` is as in a PPO cache. Equal prompts are one tensor, so that they are computed once."""
        prompts = {"": row["prompt"]}
        sessions = []
        for _ in range(count):
            try:
                instance = Instance(self.environment, row["turns"], row["columns"], seed)
                transcript = Transcript(list(seed), instance.observation)
                if instance.observation not in prompts:
                    prompts[instance.observation] = self._prompt(row, transcript)
                sessions.append(Session(self, prompts[instance.observation], instance, transcript))
            except RewardError as error:  # it is raised when the episodes are scored, which all ranks do together
                return [Session(self, row["prompt"], error, Transcript(list(seed))) for _ in range(count)]
        return sessions

    def _prompt(self, row: Mapping[str, Any], transcript: Transcript) -> Tensor:
        example = Example(transcript.prompt(row["turns"]), as_messages=True, closed=row["closed"])
        tokenized = self._tokenize([example])
        observed = f"With what {self.environment.name}.reset returned, a prompt"
        if not tokenized.rows:
            raise RewardError(f"{observed} cannot be used: {', '.join(tokenized.dropped)}.")
        if tokenized.cut and not self._has_warned:
            self._has_warned = True
            limit = f"{self._prompt_limit:,} tokens (--max_prompt_seq_len)"
            logger.warning("%s was over %s: %s. Others may be too.", observed, limit, ", ".join(tokenized.cut))
        return torch.tensor(tokenized.rows[0][1]["prompt"])


class Session:
    """One episode's `Responder`."""

    def __init__(
        self, sessions: Sessions, prompt: Tensor, instance: Instance | RewardError, transcript: Transcript
    ) -> None:
        self.prompt = prompt
        self.instance = instance
        self._sessions = sessions
        self._transcript = transcript
        self._read = 0  # of the answer's tokens

    def reply(self, turn: Sequence[int], room: int) -> Future[list[int]] | None:
        """The calls of one turn run in order, as they share a state. Those of other episodes run meanwhile."""
        sessions = self._sessions
        parsed = sessions.parse(sessions.chat_format.decode(turn[:-1]))
        self._read += len(turn)
        self._add([parsed.turn])
        is_over = self._transcript.iterations == sessions.environment.max_iterations
        if is_over or not (parsed.turn.tool_calls or parsed.faults) or isinstance(self.instance, RewardError):
            return None
        return in_background(partial(self._run, self.instance, parsed, room))

    def transcript(self, answer: Sequence[int]) -> Transcript:
        """Once the episode is over. A last turn that the limit has cut off calls nothing."""
        chat_format = self._sessions.chat_format
        if rest := answer[self._read :]:
            self._read = len(answer)
            self._add([chat_format.turn_of(chat_format.decode(rest))])
        return self._transcript._replace(checksum=getattr(self.instance, "checksum", 0))

    def _run(self, instance: Instance, parsed: ParsedTurn, room: int) -> list[int]:
        calls = parsed.turn.tool_calls
        results = [*map(instance.call, calls), *map(Result.error, parsed.faults)]
        turns = [Turn("tool", result.text, name=_UNKNOWN_TOOL) for result in results]
        for place, call in enumerate(calls):
            # A template may write the name, and a made-up one is the model's text.
            name = call.name if call.name in self._sessions.environment.methods else _UNKNOWN_TOOL
            turns[place] = turns[place]._replace(name=name, call_id=call.id)
        may_fit = sum(len(result.text) for result in results) < room * _LONGEST_TOKEN
        ids = self._sessions.encode(turns) if may_fit else []
        if 0 < len(ids) < room:
            self._read += len(ids)
            self._add(turns)
        else:
            ids = []
        before = self._transcript
        self._transcript = before._replace(
            iterations=before.iterations + 1,
            calls=before.calls + len(results),
            failures=before.failures + sum(result.failed for result in results),
            result_tokens=before.result_tokens + len(ids),
        )
        return ids

    def _add(self, turns: Sequence[Turn]) -> None:
        self._transcript = self._transcript._replace(turns=(*self._transcript.turns, *turns))
