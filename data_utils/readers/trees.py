"""OpenAssistant's exports, whose rows are single messages or whole trees -> a row for each of the user's messages."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from data_utils.errors import quoted
from data_utils.readers.records import BadRow, Origin, Record, Rows

_ROLES = {"prompter": "user", "user": "user", "assistant": "assistant"}
_KEPT_COLUMNS = ("message_id", "message_tree_id", "lang")


class _Message(NamedTuple):
    id: str
    parent: str  # empty for a root
    role: str
    rank: float  # among the replies to its parent, the best lowest; infinite if it has none
    is_removed: bool  # deleted, or turned down in review
    fields: Mapping[str, Any]
    record: Record  # for its place


def is_tree_row(row: Mapping[str, Any]) -> bool:
    """Whether a row is one message of a tree, or a whole tree."""
    message = _root_in(row)
    if not {"message_id", "role", "text"} <= message.keys():
        return False
    role = str(message["role"]).strip().lower()
    return role == "prompter" or (role in _ROLES and "parent_id" in message)  # a root may have no "parent_id"


def tree_rows(rows: Rows, origin: Origin) -> Rows:
    """Each has a dialogue as `prompt`, its best reply as `chosen`, and the worst, if they are ranked, as `rejected`.

    The messages may come in any order, so all of them are held in memory.
    """
    messages: dict[str, _Message] = {}
    for row in rows:
        for found in [row] if isinstance(row, BadRow) else _messages_in(_root_in(row), row, None):
            if isinstance(found, BadRow):
                yield found
            elif messages.setdefault(found.id, found) is not found:
                yield BadRow(found.record.place, f'the "message_id" {quoted(found.id)} comes twice')
    replies = defaultdict[str, list[_Message]](list)
    # By id after the rank, so that the order of the file does not choose among equals.
    for message in sorted(messages.values(), key=lambda message: (message.rank, message.id)):
        replies[message.parent].append(message)
    top_rank = min((message.rank for message in messages.values()), default=0)  # exports count from 0 or from 1
    removed = 0
    waiting: list[tuple[_Message, list[_Message] | None]] = [(root, []) for root in reversed(replies.pop("", []))]
    while waiting:
        message, above = waiting.pop()
        path = None if above is None or message.is_removed else [*above, message]
        below = replies.pop(message.id, [])
        waiting += [(reply, path) for reply in reversed(below)]
        if path is None:
            removed += 1
        elif message.role == "user":
            yield from _rows_for(path, [reply for reply in below if reply.role == "assistant"], top_rank)
    for message in (message for rest in replies.values() for message in rest):
        yield BadRow(message.record.place, f'its "parent_id" {quoted(message.parent)} leads to no first message')
    origin.note(f"{len(messages):,} messages are joined into dialogues, each with its best and its worst reply")
    if removed:
        origin.note(f"left out as deleted, turned down in review, or below such a message: {removed:,}")


def _root_in(row: Mapping[str, Any]) -> Mapping[str, Any]:
    return row["prompt"] if isinstance(row.get("prompt"), Mapping) else row


def _messages_in(fields: Any, record: Record, parent: str | None) -> Iterator[_Message | BadRow]:
    """A message, and those that are nested in its replies."""
    role = _ROLES.get(_word(fields.get("role")).lower()) if isinstance(fields, Mapping) else None
    if role is None or not _word(fields.get("message_id")) or fields.get("text") is None:
        yield BadRow(record.place, 'a message needs a "message_id", a "text", and the "role" prompter or assistant')
        return
    try:
        rank = float(_word(fields.get("rank")) or math.inf)
    except ValueError:
        yield BadRow(record.place, f'"rank" must be a number, not {quoted(fields["rank"])}')
        return
    is_deleted = _word(fields.get("deleted")).lower() in ("true", "1", "yes")
    is_turned_down = _word(fields.get("review_result")).lower() in ("false", "0", "no")
    own_id = _word(fields["message_id"])
    yield _Message(
        own_id, parent or _word(fields.get("parent_id")), role, rank, is_deleted or is_turned_down, fields, record
    )
    replies = fields.get("replies")
    for reply in replies if isinstance(replies, list) else ():
        yield from _messages_in(reply, record, own_id)


def _word(value: Any) -> str:
    """An id, a flag or a rank, alike from JSON and from a table in which gaps have made whole numbers floats."""
    text = str(value).strip().removesuffix(".0")
    return "" if text.lower() in ("none", "null", "nan") else text


def _rows_for(path: Sequence[_Message], replies: Sequence[_Message], top_rank: float) -> Iterator[Record]:
    """Earlier answers are masked: each is trained on in its own row, if it is the best there."""
    prompt = [_as_message(message, is_target=False) for message in path]
    kept = [reply for reply in replies if not reply.is_removed]
    ranked = [reply for reply in kept if reply.rank < math.inf]
    best: list[_Message | None] = [reply for reply in kept if reply.rank == kept[0].rank]
    worst = ranked[-1] if ranked and ranked[-1].rank > ranked[0].rank else None
    is_unranked = all(reply.rank == math.inf for reply in replies)
    asked = path[-1]
    for reply in best or [None]:
        row = {
            "prompt": prompt,
            "chosen": _as_message(reply, is_target=reply.rank == top_rank or is_unranked) if reply else None,
            "rejected": _as_message(worst, is_target=True) if worst else None,
            **{name: asked.fields.get(name) for name in _KEPT_COLUMNS},
        }
        yield asked.record.part.record(row, asked.record.number, asked.record.column)


def _as_message(message: _Message, is_target: bool) -> dict[str, Any]:
    mask = {"weight": 0} if message.role == "assistant" and not is_target else {}
    return {"role": message.role, "content": message.fields["text"], **mask}
