"""HTTP to a vLLM server. It takes no proxy and follows no redirect, so prompts and the key go to that one address."""

import json
import os
import re
import socket
from collections.abc import Collection, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from data_utils.common.time_limit import in_background
from training.config.vllm import API_KEY
from training.errors import ServerError, first_line

Json = Any

_TOKEN_COUNTS = re.compile(r"^vllm:(?:generation|prompt)_tokens_total\b.*$", re.MULTILINE)
_QUOTED_CHARACTERS = 300


class RefusedError(ServerError):
    """The server has answered, with an error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Server:
    """A request may take any time, as long as the server goes on computing tokens."""

    def __init__(self, url: str, timeout: float) -> None:
        self.url = url
        self.name = f"The vLLM server at {url}"
        self._url = urlsplit(url)
        self._timeout = timeout
        self._key = os.environ.get(API_KEY, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise ServerError(f"{API_KEY} has characters that a header cannot hold. Set it again.")
        self._open: set[socket.socket] = set()
        self._is_closed = False

    def send(self, route: str, body: Mapping[str, Json] | None = None) -> Future[Json]:
        """POST `body`, or GET without one. An answer that is no JSON comes as text."""
        return in_background(lambda: self._exchange(route, body, None))

    def ask(self, route: str, body: Mapping[str, Json] | None = None) -> Json:
        """`send`, and wait."""
        (answer,) = self.first_done([self.send(route, body)])
        return answer.result()

    def ask_if_served(self, route: str, body: Mapping[str, Json] | None = None) -> Json:
        """None if the server has no such route."""
        try:
            return self.ask(route, body)
        except RefusedError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return None

    def first_done(self, futures: Collection[Future[Any]]) -> set[Future[Any]]:
        """Wait for one or more. Those of others, such as a tool's, may be among them."""
        counts = None
        while not (done := wait(futures, self._timeout / 2, FIRST_COMPLETED).done):
            earlier = counts
            counts = self._token_counts() if self._open else None
            if counts is not None and counts == earlier:
                self.hang_up()
                raise ServerError(
                    f"{self.name} has not answered or made progress for {self._timeout:g} seconds. "
                    "Restart it, or raise --vllm_server_timeout."
                )
        return done

    def hang_up(self) -> None:
        """On every open request, which vLLM then drops."""
        for connection in self._open.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Also for the requests that another thread is about to send."""
        self._is_closed = True
        self.hang_up()

    def _token_counts(self) -> list[str]:
        try:
            return _TOKEN_COUNTS.findall(str(self._exchange("/metrics", None, min(self._timeout / 4, 10))))
        except ServerError:
            return []

    def _exchange(self, route: str, body: Mapping[str, Json] | None, patience: float | None) -> Json:
        url = self._url
        kind = HTTPSConnection if url.scheme == "https" else HTTPConnection
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        try:
            with closing(kind(url.netloc, timeout=patience or self._timeout)) as connection:
                connection.connect()
                line = connection.sock
                line.settimeout(patience)
                self._open.add(line)
                try:
                    if self._is_closed:
                        raise ConnectionAbortedError("the run has ended")
                    content = None if body is None else json.dumps(body)
                    connection.request("GET" if body is None else "POST", url.path + route, content, headers)
                    response = connection.getresponse()
                    text = response.read().decode(errors="replace")
                finally:
                    self._open.discard(line)
        except (OSError, HTTPException, UnicodeError) as error:
            raise ServerError(f"{self.name} cannot be reached ({self._quoted(first_line(error))}).") from None
        answer: Json = text
        with suppress(ValueError):
            answer = json.loads(text)
        if response.status != HTTPStatus.OK:
            raise RefusedError(self._refusal(route, response.status, answer), response.status)
        return answer

    def _refusal(self, route: str, status: int, answer: Json) -> str:
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return f"{self.name} {'refuses the key' if self._key else 'wants a key'}. Put its key into {API_KEY}."
        for key in ("error", "message", "detail"):
            answer = answer.get(key, answer) if isinstance(answer, dict) else answer
        return f"{self.name} answered {route} with status {status} ({self._quoted(str(answer))})."

    def _quoted(self, text: str) -> str:
        hidden = text.replace(self._key, "***") if self._key else text
        return " ".join(hidden.split())[:_QUOTED_CHARACTERS].rstrip(".")
