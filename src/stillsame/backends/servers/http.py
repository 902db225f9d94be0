"""JSON over HTTP to one address, within limits, and with the key kept out of all that comes back."""

from __future__ import annotations

import itertools
import json
import os
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from email.utils import mktime_tz, parsedate_tz
from time import sleep
from typing import Any

import httpx

from stillsame.core.limits import MIB
from stillsame.core.progress import announce
from stillsame.errors import UsageError, one_line
from stillsame.wording import printable

MOST_REQUESTS = 5000
LARGEST_REPLY = 32 * MIB
SECONDS_TO_CONNECT = 10
SECONDS_TO_REPLY = 300
MOST_RETRIES = 6
LONGEST_WAIT = 60
_BUSY = (429, 503)
_HIDDEN = "[key]"
# A shorter key, such as "x" or "EMPTY", is also part of ordinary text.
_SHORTEST_SECRET = 8


class Refused(UsageError):
    """The server understood the request and turned it down."""

    def __init__(self, message: str, status: int, reason: str) -> None:
        super().__init__(message)
        self.status, self.reason = status, reason

    @property
    def no_such_route(self) -> bool:
        return self.status in (404, 405, 501)


class Connection:
    def __init__(self, address: str, key_variable: str | None) -> None:
        self.address = address
        self._root = address.removesuffix("/v1")
        self._key = "" if key_variable is None else _key_in(key_variable)
        self._requests = itertools.count(1)
        # With no compression, the limit on a reply's size is one on memory too.
        headers = {"Accept-Encoding": "identity", "Content-Type": "application/json"}
        self._client = httpx.Client(
            headers=headers | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
            timeout=httpx.Timeout(SECONDS_TO_REPLY, connect=SECONDS_TO_CONNECT),
            # llama-server closes a connection after some requests, which would fail the next one.
            limits=httpx.Limits(max_keepalive_connections=0),
            follow_redirects=False,
            trust_env=False,  # a proxy is another address, and .netrc another key
            verify=ssl.create_default_context(),
        )

    def close(self) -> None:
        self._client.close()

    @contextmanager
    def reply(self, route: str, body: dict[str, Any] | None = None) -> Iterator[Any]:
        """To a POST of `body`, or to a GET. Read it within the block, which catches a wrong form."""
        content = self._fetched(route, body)
        try:
            yield self._without_key(json.loads(content))
        except UsageError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
            raise UsageError(
                f"{self.address} gave a malformed reply to {route} ({self._shown(one_line(error, 2000))}). "
                "Check that the address is that of the inference server's API."
            ) from None

    def _fetched(self, route: str, body: dict[str, Any] | None) -> bytes:
        for attempt in itertools.count():
            response, content = self._sent(route, body)
            if response.is_success:
                return content
            wait = _wait(response.headers.get("Retry-After"), attempt)
            if response.status_code not in _BUSY or attempt == MOST_RETRIES or wait > LONGEST_WAIT:
                break
            announce(f"waiting {wait:.0f} s, as the server is busy")
            sleep(wait)
        raise self._error(route, response, content)

    def _sent(self, route: str, body: dict[str, Any] | None) -> tuple[httpx.Response, bytes]:
        if next(self._requests) > MOST_REQUESTS:
            raise UsageError(
                f"{self.address} was sent {MOST_REQUESTS:,} requests, the limit. Give fewer inputs."
            )
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        deadline, content = time.monotonic() + SECONDS_TO_REPLY, bytearray()
        try:
            with self._client.stream(method, self._root + route, content=data) as response:
                for chunk in response.iter_raw():
                    content += chunk
                    if time.monotonic() > deadline:
                        raise httpx.ReadTimeout("")
                    if len(content) > LARGEST_REPLY:
                        raise UsageError(
                            f"{self.address} replied to {route} with over {LARGEST_REPLY // MIB} MiB, the "
                            "limit. Check that the address is that of the inference server's API."
                        )
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.InvalidURL, UnicodeError) as error:
            raise UsageError(
                f"No connection to {self.address} ({self._shown(str(error))}). "
                "Start the server, and check the host, the port, and http or https."
            ) from None
        except httpx.TimeoutException:
            raise UsageError(
                f"{self.address} did not reply to {route} within {SECONDS_TO_REPLY} s. "
                "Try again when it is less busy, or with a smaller --max-length."
            ) from None
        except httpx.HTTPError as error:
            raise UsageError(
                f"{self.address} broke off its reply to {route} ({self._shown(str(error))}). "
                "See the server's log: it may have crashed."
            ) from None
        return response, bytes(content)

    def _error(self, route: str, response: httpx.Response, content: bytes) -> UsageError:
        status, reason = response.status_code, self._shown(_reason(content))
        if 300 <= status < 400:
            place = self._shown(response.headers.get("Location", "").partition("?")[0])
            return UsageError(
                f"{self.address} redirects {route} to {place or 'another place'}, and no redirect is "
                "followed. If that is the server you mean, give its address."
            )
        start = f"{self.address} answered {route} with {status}" + (f" ({reason})" if reason else "")
        if status in (401, 403):
            remedy = "Check the key" if self._key else "If it needs a key, add ,api_key_env=VARIABLE"
            return UsageError(f"{start}. {remedy}.")
        if status in _BUSY:
            return UsageError(f"{start}, and stays busy. Try again later.")
        remedy = "See the server's log."
        if "context" in reason.lower():
            remedy = "Start it with a longer context, or give shorter inputs or a smaller --max-length."
        elif "model" in reason.lower():
            remedy = "Check the name in ,model=NAME."
        return Refused(f"{start}. {remedy}", status, reason)

    def _shown(self, text: str) -> str:
        """The key goes before the text is cut, which could leave a part of it."""
        text = " ".join((text.replace(self._key, _HIDDEN) if self._key else text).split())
        return printable(text[:200])

    def _without_key(self, value: Any) -> Any:
        if len(self._key) < _SHORTEST_SECRET:
            return value
        if isinstance(value, dict):
            return {self._without_key(name): self._without_key(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(self._without_key, value))
        return value.replace(self._key, _HIDDEN) if isinstance(value, str) else value


def _key_in(variable: str) -> str:
    # The name is not repeated: some keys look like one.
    key = os.environ.get(variable, "").strip()
    if not key:
        raise UsageError(
            "The variable that api_key_env= names is not set. Export it, with the key as its value."
        )
    if not (key.isascii() and key.isprintable()):
        raise UsageError(
            "The variable that api_key_env= names holds more than one line of ASCII. Set it anew."
        )
    return key


def _wait(asked: str | None, attempt: int) -> float:
    """Retry-After is in seconds, or a date."""
    try:
        date = parsedate_tz(asked)
        return max(0.0, mktime_tz(date) - time.time() if date else float(asked or ""))
    except (ValueError, OverflowError):
        return float(2**attempt)


def _reason(content: bytes) -> str:
    """Engines put it under one of these keys, nested or not. A page of HTML says no more than its status."""
    try:
        found = json.loads(content)
    except (ValueError, RecursionError):
        return "" if content.lstrip().startswith(b"<") else content.decode(errors="replace")
    for key in ("error", "detail", "message"):
        found = found.get(key, found) if isinstance(found, dict) else found
    return str(found)
