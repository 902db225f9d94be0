"""The lengths that transformers configs name, and what it costs to run a sequence of some length."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_LENGTH = re.compile(
    r"(window|window_size|chunk_size|chunk_length|local_attention|local_radius|floor_scale"
    r"|max_distance|max_relative_positions|original_max_position_embeddings|seq_len|seq_length)$"
)
_POSITIONS = ("max_position_embeddings", "n_positions", "max_seq_len")
_TEXT_PARTS = re.compile(r"text_config|encoder|attn_config|rope_\w+|\w+_attention")
# One token past a window changes one attention weight of one position, which 16-bit rounding would hide.
_PAST = 16
# Some models start counting positions at 2.
_OFFSET = 2


@dataclass(frozen=True)
class Limit:
    setting: str
    value: int
    differs: bool
    """The other config gives another value, or none."""
    length: int
    """The length to run."""

    @property
    def is_end(self) -> bool:
        """It is where a model's range ends, not a switch within the range."""
        return self.setting.rpartition(".")[2] in _POSITIONS

    def __str__(self) -> str:
        return f"{self.setting}={self.value}"


@dataclass(frozen=True)
class Limits:
    named: Sequence[Limit] = ()
    """Shortest first."""
    longest: int | None = None
    """What a table of positions allows."""
    width: int = 0
    layers: int = 0
    segments: int = 0
    """How many token types all the models know."""

    @classmethod
    def of(cls, configs: Sequence[Mapping[str, Any]]) -> Limits:
        sides = [dict(_flat(config)) for config in configs]
        tables = [n for side in sides if not _rotates(side) and (n := _first(side, *_POSITIONS))]
        longest = max(1, min(tables) - _OFFSET) if tables else None
        named: dict[int, Limit] = {}
        for side in sides:
            for path, value in _lengths(side):
                # A setting moves between releases, as rope_scaling did to rope_parameters.
                name = path.rpartition(".")[2]
                own = [{n for p, n in _lengths(s) if p.rpartition(".")[2] == name} for s in sides]
                length = min(value + _PAST, longest or value + _PAST)
                limit = Limit(path, value, any(value not in values for values in own), length)
                # Past the end of plain rotary positions nothing switches.
                matters = not limit.is_end or limit.differs or longest or "dynamic" in side.values()
                if matters and (limit.is_end or value < length) and (limit.differs or length not in named):
                    named[length] = limit
        width = max((_first(side, "hidden_size", "n_embd", "d_model", "dim") for side in sides), default=0)
        layers = max(
            (_first(s, "num_hidden_layers", "n_layer", "n_layers", "num_layers") for s in sides), default=0
        )
        segments = min((_first(side, "type_vocab_size") for side in sides), default=0)
        return cls([named[length] for length in sorted(named)], longest, width, layers, segments)

    def products(self, length: int, outputs_a_token: float) -> float:
        """Roughly how many multiplications one pass takes: the blocks, their attention, and the head."""
        return length * self.width * (self.layers * (12 * self.width + 2 * length) + outputs_a_token)


def _flat(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        value = getattr(value, "__dict__", value) if _TEXT_PARTS.fullmatch(str(name)) else value
        if not isinstance(value, Mapping):
            yield f"{prefix}{name}", value
        elif _TEXT_PARTS.fullmatch(str(name)):
            yield from _flat(value, f"{prefix}{name}.")


def _lengths(settings: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    for path, value in settings.items():
        if _LENGTH.search(path) or path.rpartition(".")[2] in _POSITIONS:
            values = value if isinstance(value, list | tuple) else [value]
            yield from ((path, number) for number in values if type(number) is int and number > 1)


def _rotates(settings: Mapping[str, Any]) -> bool:
    return any(path.endswith(("rope_theta", "rotary_emb_base")) for path in settings)


def _first(settings: Mapping[str, Any], *names: str) -> int:
    found = (value for path, value in settings.items() if path.rpartition(".")[2] in names)
    return next((value for value in found if type(value) is int and value > 0), 0)
