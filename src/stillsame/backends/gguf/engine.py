"""Runs a file in llama.cpp on the CPU, through llama-cpp-python, in a child process that may crash."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stillsame.backends.gguf.file import EMBEDDING, HEAD
from stillsame.backends.remote.hosted import Hosted
from stillsame.core.tensors import Values

# From here on a build with BLAS leaves the integer kernels, which are those that generate text.
_SMALL_BATCH = 16
_LARGEST_BATCH = 512


class Seen(NamedTuple):
    """What went into the operator that uses a weight, and what came out, before any bias."""

    input: Values
    output: Values


class LlamaCpp:
    """Each method raises `StepFailed` if the engine refuses the file or crashes."""

    def __init__(self, path: Path, threads: int) -> None:
        self._build = partial(_Engine, path, threads)
        self._hosted: Hosted | None = None

    @staticmethod
    def is_installed() -> bool:
        return importlib.util.find_spec("llama_cpp") is not None

    def _call(self, method: str, *arguments: object) -> Any:
        self._hosted = self._hosted or Hosted("llama.cpp", self._build)
        return self._hosted.call(method, *arguments)

    def version(self) -> str:
        return str(self._call("version"))

    def tokenize(self, text: str, special: bool) -> list[int]:
        return list(self._call("tokenize", text, special))

    def logits(self, rows: Sequence[Sequence[int]], positions: Values) -> Values:
        """`positions` count through the tokens of all the rows."""
        return np.asarray(self._call("logits", rows, positions))

    def layers(self, row: Sequence[int], weights: Collection[str]) -> tuple[dict[str, Seen], Values]:
        """By weight, and then the logits."""
        seen, logits = self._call("layers", row, set(weights))
        return seen, logits

    def close(self) -> None:
        if self._hosted is not None:
            self._hosted.close()


class _Node(ctypes.Structure):
    """ggml_tensor, which the bindings leave opaque."""


_Node._fields_ = (
    ("type", ctypes.c_int),
    ("buffer", ctypes.c_void_p),
    ("sizes", ctypes.c_int64 * 4),
    ("strides", ctypes.c_size_t * 4),
    ("operator", ctypes.c_int),
    ("parameters", ctypes.c_int32 * 16),
    ("flags", ctypes.c_int32),
    ("sources", ctypes.POINTER(_Node) * 10),
    ("viewed", ctypes.c_void_p),
    ("view_offset", ctypes.c_size_t),
    ("data", ctypes.c_void_p),
    ("name", ctypes.c_char * 64),
)


def _values(node: _Node) -> Values | None:
    """A copy, if it is float32."""
    sizes, strides = tuple(node.sizes)[::-1], tuple(node.strides)[::-1]
    if node.type != 0 or not node.data or 0 in sizes:
        return None
    length = 4 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    memory: Any = (ctypes.c_char * length).from_address(node.data)
    return np.ndarray(sizes, np.float32, memory, 0, strides).copy()


class _Watcher:
    """Goes by the weights that an operator reads, since the names of results repeat and vary."""

    def __init__(self, weights: Collection[str]) -> None:
        self.seen: dict[str, Seen] = {}
        self._weights = weights
        self._pending: tuple[str, Values | None] | None = None
        self._last_unary: tuple[int, Values | None] = (0, None)

    def __call__(self, address: int, before: bool, _: object) -> bool:
        node = _Node.from_address(address)
        if before:  # an operator may write over its input
            self._pending = self._use_of_a_weight(node)
        elif self._pending is not None:
            (name, given), made = self._pending, _values(node)
            if given is not None and made is not None:
                self.seen.setdefault(name, Seen(given, made))
        return True

    def _use_of_a_weight(self, node: _Node) -> tuple[str, Values | None] | None:
        first, second, third = (source.contents if source else None for source in node.sources[:3])
        if first is None or third is not None:
            return None
        if second is None:
            self._last_unary = ctypes.addressof(node), _values(first)
            return None
        left, right = (operand.name.decode(errors="replace") for operand in (first, second))
        if left in self._weights:  # a product, or with ids for its input a lookup
            return HEAD if left == EMBEDDING else left, _values(second)
        # A norm is one operator that normalises and one that multiplies.
        is_norm = right in self._weights and self._last_unary[0] == ctypes.addressof(first)
        return (right, self._last_unary[1]) if is_norm else None


class _Engine:
    def __init__(self, path: Path, threads: int) -> None:
        self._threads = threads
        self._api = api = importlib.import_module("llama_cpp")
        self._errors: list[str] = []
        self._log = api.llama_log_callback(lambda level, text, _: self._note(text.decode(errors="replace")))
        api.llama_log_set(self._log, None)
        api.llama_backend_init()
        options = api.llama_model_default_params()
        options.n_gpu_layers = 0
        self._model = api.llama_model_load_from_file(os.fsencode(path), options)
        if not self._model:
            raise RuntimeError(
                f"llama.cpp refuses the file: {next(iter(self._errors), 'it gives no reason')}"
            )
        self._vocabulary = api.llama_model_get_vocab(self._model)

    def _note(self, line: str) -> None:
        if "error" in line or "failed" in line:
            self._errors.append(line.strip())

    def version(self) -> str:
        return str(self._api.__version__)

    def tokenize(self, text: str, special: bool) -> list[int]:
        data = text.encode()
        ids = (ctypes.c_int32 * (3 * len(data) + 8))()
        return ids[
            : self._api.llama_tokenize(self._vocabulary, data, len(data), ids, len(ids), special, True)
        ]

    def logits(self, rows: Sequence[Sequence[int]], positions: Values) -> Values:
        """Half of each row as a prompt, and the rest in small batches that read the cache."""
        found, before = [], 0
        for row in rows:
            half, wanted = len(row) // 2, set((positions - before).tolist())
            starts = [*range(0, half, _LARGEST_BATCH), *range(half, len(row), _SMALL_BATCH)]
            with self._context(len(row)) as context:
                for start, stop in zip(starts, [*starts[1:], len(row)], strict=True):
                    found += self._decoded(context, row, range(start, stop), wanted)
            before += len(row)
        return np.stack(found)

    def layers(self, row: Sequence[int], weights: Collection[str]) -> tuple[dict[str, Seen], Values]:
        watcher, everywhere = _Watcher(weights), range(len(row))
        with self._context(len(row), self._api.ggml_backend_sched_eval_callback(watcher)) as context:
            return watcher.seen, np.stack(self._decoded(context, row, everywhere, everywhere))

    @contextmanager
    def _context(self, length: int, watcher: object = None) -> Iterator[Any]:
        options = self._api.llama_context_default_params()
        options.n_ctx = max(length, 256)
        options.n_batch = options.n_ubatch = min(options.n_ctx, _LARGEST_BATCH)
        options.n_threads = options.n_threads_batch = self._threads
        options.offload_kqv = options.op_offload = False
        # Flash attention adds up in float16, which no twin here measures. The switch has had two names.
        options.flash_attn, options.flash_attn_type = False, 0
        if watcher is not None:
            options.cb_eval = watcher
        context = self._api.llama_init_from_model(self._model, options)
        if not context:
            raise RuntimeError(f"llama.cpp cannot make a context: {' '.join(self._errors[-1:])}")
        try:
            yield context
        finally:
            self._api.llama_free(context)

    def _decoded(
        self, context: Any, row: Sequence[int], part: range, wanted: Collection[int]
    ) -> list[Values]:
        api = self._api
        batch = api.llama_batch_init(len(part), 0, 1)
        batch.n_tokens = len(part)
        for n, position in enumerate(part):
            batch.token[n], batch.pos[n], batch.logits[n] = row[position], position, position in wanted
            batch.n_seq_id[n], batch.seq_id[n][0] = 1, 0
        code = api.llama_decode(context, batch)
        api.llama_batch_free(batch)
        if code:
            raise RuntimeError(f"llama_decode gives {code}: {' '.join(self._errors[-1:])}")
        size = api.llama_vocab_n_tokens(self._vocabulary)
        kept = (n for n, position in enumerate(part) if position in wanted)
        return [np.ctypeslib.as_array(api.llama_get_logits_ith(context, n), (size,)).copy() for n in kept]
