"""The address of a server and its arguments, as a target gives them. This loads no HTTP library."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from stillsame.errors import UsageError
from stillsame.wording import suggestion

_ARGUMENTS = ("model", "api_key_env", "precision")
_KEY_ADVICE = "Put the key into an environment variable, and add ,api_key_env=VARIABLE to the address."


def is_address(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


def checked_address(text: str) -> str:
    """Without a final slash. One that is refused may hold a key, so no message repeats it."""
    if "@" in text or "?" in text or "#" in text:
        raise UsageError(f"A server's address may hold no password, query or fragment. {_KEY_ADVICE}")
    try:
        parts = urlsplit(text)
        usable = parts.hostname and parts.port != 0 and text.isprintable() and " " not in text
    except ValueError:
        usable = False
    if not usable:
        raise UsageError("The server's address has no valid host and port. Write http://HOST:PORT.")
    return text.rstrip("/")


def require_arguments(arguments: Mapping[str, Any]) -> None:
    for name in arguments:
        if name not in _ARGUMENTS:
            advice = _KEY_ADVICE if "key" in name or "token" in name else suggestion(name, _ARGUMENTS)
            raise UsageError(f"A server takes no argument {name}. {advice}")
    if not re.fullmatch(r"[A-Za-z_]\w*", str(arguments.get("api_key_env", "_"))):
        raise UsageError(f"api_key_env= takes the name of a variable, not the key. {_KEY_ADVICE}")
