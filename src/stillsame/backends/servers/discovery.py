"""Finds out which engine is at an address, and which of its models is meant."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from stillsame.backends.servers.http import Connection, Refused
from stillsame.backends.servers.llama_cpp import LlamaServer
from stillsame.backends.servers.ollama import Ollama
from stillsame.backends.servers.openai import OpenAiServer
from stillsame.backends.servers.server import Server, typed
from stillsame.backends.servers.sglang import SgLang
from stillsame.backends.servers.vllm import Vllm
from stillsame.core.progress import announce
from stillsame.errors import UsageError
from stillsame.wording import listing

_BY_OWNER: dict[str, type[Server]] = {"llamacpp": LlamaServer, "vllm": Vllm, "sglang": SgLang}


@contextmanager
def connect(address: str, arguments: Mapping[str, Any]) -> Iterator[Server]:
    announce(f"asking {address} what it offers")
    with closing(Connection(address, arguments.get("api_key_env"))) as connection:
        wanted = None if "model" not in arguments else str(arguments["model"])
        models = _models(connection, needed=wanted is None)
        owner = next((str(entry.get("owned_by")) for entry in models.values()), "")
        engine = _BY_OWNER.get(owner) or (Ollama if _is_ollama(connection) else OpenAiServer)
        # Other servers may load a model that they do not list, so they are left to refuse a name.
        name = wanted if wanted and engine is OpenAiServer else _chosen(address, wanted, models)
        try:
            server = engine(connection, name, models.get(name, {}))
        except TypeError as error:
            raise UsageError(
                f"{address} gave a malformed reply to /v1/models ({error}). See its log."
            ) from None
        yield server


def _models(connection: Connection, *, needed: bool) -> dict[str, dict[str, Any]]:
    try:
        with connection.reply("/v1/models") as reply:
            return {typed(str, entry["id"]): entry for entry in reply["data"] or ()}
    except Refused as refusal:
        if not needed:
            return {}
        raise UsageError(
            f"{connection.address} lists no models: /v1/models gives {refusal.status}. Check that the "
            "address is that of an inference server's API. If it is, add ,model=NAME."
        ) from None


def _is_ollama(connection: Connection) -> bool:
    try:
        with connection.reply("/api/version") as reply:
            return set(reply) == {"version"}
    except UsageError:  # a gateway answers a route that it lacks in any way
        return False


def _chosen(address: str, wanted: str | None, models: Mapping[str, Mapping[str, Any]]) -> str:
    if wanted is None and len(models) == 1:
        return next(iter(models))
    for name, entry in models.items():
        aliases = entry.get("aliases")
        if wanted in (name, name.removesuffix(":latest"), *(aliases if isinstance(aliases, list) else ())):
            return name
    served = listing(map(ascii, models)) or "no model that it lists"
    problem = "" if wanted is None else f"has no model {wanted!r}. It "
    raise UsageError(f"{address} {problem}serves {served}. Name one by adding ,model=NAME to the address.")
