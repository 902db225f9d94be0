"""The inputs that stages are tried on: built-in ones, chosen for the bugs that they show, and the user's."""

# ruff: noqa: RUF001 (the texts hold look-alike characters on purpose)

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray


@dataclass(frozen=True)
class Probes:
    """The user's own, which join the built-in ones."""

    texts: Sequence[str] = ()
    chats: Sequence[Sequence[Mapping[str, Any]]] = ()
    images: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """By name: uint8, as height x width, or with 3 or 4 channels last."""
    audio: Mapping[str, tuple[NDArray[Any], int]] = field(default_factory=dict)
    """By name: one channel of float samples, and their rate."""


SENTENCE = "The quick brown fox jumps over the lazy dog"
TEXTS = (
    SENTENCE,
    "Hello",
    "",
    # Digits: split singly, in threes, or not at all.
    "1 12 123 1234 12345 1234567890",
    "In 2024 it cost $1,299.50 (up 7%), or 3.14e-10; call 555-0100 at 09:45.",
    "x86_64 3rd ½ ² ٤٢ ４２",
    # Spaces and line ends.
    " leading",
    "trailing  ",
    " ",
    "two  three   four    eight        spaces",
    "tab\tand\t\ttabs \t mixed",
    "one\ntwo\n\nthree\n\n\n four \n",
    "\nWindows\r\nline ends.\r\n\r\nand\rold ones",
    "no\u00a0break, zero\u200bwidth, soft\u00adhyphen, wide\u3000space, \ufeffmark",
    "bell\x07, escape\x1b[0m and \ufffd",
    # Case, contractions and punctuation.
    "UPPER lower Title camelCase snake_case McDonald İstanbul STRASSE straße",
    "I'm sure it's what they've said, DON'T you? We'LL see; he\u2019d go.",
    "Wait , what ? No . It is n't ... really?! (yes) [no] {maybe} --- “quoted” — end.",
    # Accents, composed and not, and what NFKC folds.
    "café naïve Ångström São Paulo Việt Nam",
    "cafe\u0301 nai\u0308ve A\u030angstro\u0308m",
    "ﬁne ｆｕｌｌ ™ ① ㎏",
    # Scripts.
    "Привет, мир! Ελληνικά",
    "你好，世界。今天天气很好",
    "こんにちは、カタカナ 한국어 문장",
    "مرحبا بالعالم שלום עולם",
    "नमस्ते दुनिया สวัสดีชาวโลก",
    "🙂 👍🏽 👩\u200d👩\u200d👧 🇵🇹 ❤\ufe0f a🦙b 𓀀",
    # Code and markup.
    'def f(x):\n    if x >= 10:\n        return {"a": [1, 2]}  # done\n\treturn None\n',
    '<div class="a">&amp;</div> https://example.com/a_b?q=1&r=2 me@example.com C:\\dir\\file',
    "pneumonoultramicroscopicsilicovolcanoconiosis " + "ab" * 60,
    # Special in some vocabularies, and plain text in the others.
    "<s> a</s><unk> [CLS] b[SEP] [MASK] <mask> <|endoftext|> <|im_start|>c<think>",
)


def _said(role: str, content: Any, **more: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **more}


_ASKS = _said("user", "What is the capital of France?")
_SYSTEM = _said("system", "Answer in one word.")
_REPLIES = _said("assistant", "Paris.")
_ASKS_AGAIN = _said("user", "And of Peru?")
_THINKS = _said("assistant", "<think>\nIt is Paris.\n</think>\n\nParis.")
_CALL = {"name": "weather", "arguments": {"city": "São Paulo"}}
_CALLS = _said("assistant", "", tool_calls=[{"id": "call12345", "type": "function", "function": _CALL}])
_RETURNS = _said("tool", "21 °C", name="weather", tool_call_id="call12345")
_CITY = {"city": {"type": "string", "description": "The city's name, such as <Zürich>"}}
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Get the weather.",
            "parameters": {"type": "object", "properties": _CITY, "required": ["city"]},
        },
    }
]
_SHOWS = _said("user", [{"type": "image"}, {"type": "text", "text": "What is this?"}])

CHATS: dict[str, dict[str, Any]] = {
    "one user message": {"messages": [_ASKS]},
    "a system message": {"messages": [_SYSTEM, _ASKS]},
    "no generation prompt": {"messages": [_ASKS, _REPLIES], "add_generation_prompt": False},
    "several turns": {"messages": [_ASKS, _REPLIES, _ASKS_AGAIN]},
    "a system message and several turns": {"messages": [_SYSTEM, _ASKS, _REPLIES, _ASKS_AGAIN]},
    "spaces around a message": {
        "messages": [_said("user", " Hi <b>&\n"), _said("assistant", "\nYes? "), _ASKS]
    },
    "an empty system message": {"messages": [_said("system", ""), _ASKS]},
    "reasoning in an earlier turn": {"messages": [_ASKS, _THINKS, _ASKS_AGAIN]},
    "thinking switched off": {"messages": [_ASKS], "enable_thinking": False},
    "thinking switched on": {"messages": [_ASKS], "enable_thinking": True},
    "tools": {"messages": [_ASKS], "tools": _TOOLS},
    "a tool call and its result": {"messages": [_SYSTEM, _ASKS, _CALLS, _RETURNS], "tools": _TOOLS},
}
CHAT_WITH_PICTURE = {"a picture": {"messages": [_SHOWS]}}

# Height, width and Pillow's mode: larger and smaller than most models take, wide, tall and odd.
IMAGES = (
    (480, 640, "RGB"),
    (224, 224, "RGB"),
    (333, 97, "RGB"),
    (61, 415, "RGB"),
    (17, 23, "RGB"),
    (120, 160, "L"),
    (120, 160, "RGBA"),
    (120, 160, "P"),
)
# Seconds and rate, where None is the side's own. One is longer than the usual window of 30 seconds.
CLIPS = ((1.3, None), (0.11, None), (31.0, None), (0.5, 8_000), (0.5, 16_000), (0.5, 44_100))
