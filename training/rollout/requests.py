"""From a row to a generator's requests, and from an answer to what a reward reads, with or without an environment."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from data_utils.tokenization.chat_format import ChatFormat
from training.environments.session import Session, Sessions
from training.rewards.sample import Sample
from training.rollout.protocol import Request


def group_requests(
    row: Mapping[str, Any], seeds: Sequence[tuple[int, ...]], sessions: Sessions | None
) -> list[Request]:
    """One for each seed. `row` is as in a PPO cache. Each gets an instance of the environment, and all one task."""
    if sessions is None:
        return [Request(row["prompt"], seed) for seed in seeds]
    started = sessions.start(row, seeds[0], len(seeds))
    return [Request(session.prompt, seed, session) for seed, session in zip(seeds, started, strict=True)]


def sample_of(
    row: Mapping[str, Any], request: Request, ids: Sequence[int], chat_format: ChatFormat, stop_ids: Collection[int]
) -> Sample:
    """`ids` are all that followed the request's prompt."""
    sample = Sample.of(row, ids, chat_format, stop_ids)
    session = request.responder
    return sample.in_episode(session.transcript(ids), session.instance) if isinstance(session, Session) else sample
