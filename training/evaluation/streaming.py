"""Turns tokens into text as they are generated."""

from collections.abc import Callable, Collection
from typing import Any

_INCOMPLETE = "\ufffd"


class TextStream:
    """A streamer for Transformers' `generate`. It holds a token back until its character is whole."""

    def __init__(self, tokenizer: Any, stop_ids: Collection[int], show: Callable[[str], None]) -> None:
        self._tokenizer, self._stop_ids, self._show = tokenizer, stop_ids, show
        self._ids: list[int] = []
        # Tokens are decoded after those shown last, since a tokenizer may drop the space that starts a text.
        self._context = self._shown = 0
        self._has_seen_prompt = self._has_started = self.stopped = False
        self.text = ""

    def put(self, ids: Any) -> None:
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
        before, through = (
            self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for ids in (self._ids[self._context : self._shown], self._ids[self._context :])
        )
        return through[len(before) :]

    def _emit(self, new: str) -> None:
        new = new if self._has_started else new.removeprefix(" ")  # that space belongs to the format
        self._context, self._shown, self._has_started = self._shown, len(self._ids), True
        self.text += new
        self._show(new)
