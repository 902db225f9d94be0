"""ONNX Runtime's execution providers. It falls back to the CPU without a word, so this asks what it did."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any

import onnxruntime

from stillsame.errors import UsageError
from stillsame.wording import count, listing, suggestion

CPU = "CPUExecutionProvider"
RECORD_ASSIGNMENT = "session.record_ep_graph_assignment_info"
_PACKAGES = {
    "cuda": "onnxruntime-gpu",
    "tensorrt": "onnxruntime-gpu",
    "dml": "onnxruntime-directml",
    "openvino": "onnxruntime-openvino",
    "qnn": "onnxruntime-qnn",
}


def _short(name: str) -> str:
    return name.lower().removesuffix("executionprovider").replace("directml", "dml")


def provider_named(name: str) -> str:
    """From `cuda` or `CUDAExecutionProvider`."""
    available = {_short(provider): provider for provider in onnxruntime.get_available_providers()}
    known = {_short(provider): provider for provider in onnxruntime.get_all_providers()}
    if (short := _short(name)) in available:
        return str(available[short])
    if short not in known:
        raise UsageError(f"ONNX Runtime has no provider named {name!r}. {suggestion(short, known, limit=30)}")
    raise UsageError(
        f"This ONNX Runtime lacks {known[short]}; it has {listing(available.values(), limit=8)}. "
        f"Install {_PACKAGES.get(short, 'a build that has it')} in place of onnxruntime."
    )


def fallback_note(session: Any, provider: str, path: Path) -> str | None:
    """What ran on the CPU in spite of the provider. If that is everything, there is nothing to judge."""
    if provider not in session.get_providers():
        raise UsageError(
            f"{provider} did not start, so ONNX Runtime would run {path} on the CPU. "
            "Check that its libraries and driver are installed, in the versions that onnxruntime needs."
        )
    if not hasattr(session, "get_provider_graph_assignment_info"):
        return (
            f"ONNX Runtime {onnxruntime.__version__} does not say which nodes of {path.name} ran on "
            f"{provider}. Any of them may have run on the CPU."
        )
    parts = session.get_provider_graph_assignment_info()
    nodes = [(part.ep_name, node.op_type) for part in parts for node in part.get_nodes()]
    elsewhere = Counter(kind for taker, kind in nodes if taker != provider)
    if elsewhere.total() == len(nodes):
        raise UsageError(
            f"{provider} takes no node of {path}, so ONNX Runtime would run all of it on the CPU. "
            "Check which operators and dtypes the provider supports, or leave out provider=."
        )
    if not elsewhere:
        return None
    kinds = listing(kind for kind, _ in elsewhere.most_common())
    return (
        f"{elsewhere.total()} of {count(len(nodes), 'node')} of {path.name} ran on the CPU, "
        f"not on {provider}: {kinds}."
    )
