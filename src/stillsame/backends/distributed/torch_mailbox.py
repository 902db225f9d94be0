"""Messages through the process group's store."""

from __future__ import annotations

import math
import os
import time
from collections import Counter

import torch.distributed as dist

from stillsame.backends.distributed.team import TIMEOUT_VARIABLE
from stillsame.backends.torch import private
from stillsame.errors import UsageError

_TIMEOUT = 60.0
_LARGEST_VALUE = 2**22  # the store refuses more than 8 MiB
_SHORTEST_PAUSE, _LONGEST_PAUSE = 2e-4, 0.02


class StoreMailbox:
    """The store needs no group of our own, serves every back end, and outlives a failed collective."""

    def __init__(self) -> None:
        self.rank, self.size, self.timeout = dist.get_rank(), dist.get_world_size(), _timeout()
        self._store = private.default_store()
        self._call = self._store.add(f"stillsame/calls/{self.rank}", 1)
        self._messages: Counter[tuple[int, int]] = Counter()

    def _next_key(self, sender: int, receiver: int) -> str:
        self._messages[sender, receiver] += 1
        return f"stillsame/{self._call}/{sender}-{receiver}/{self._messages[sender, receiver]}"

    def send(self, to: int, message: bytes) -> None:
        key, starts = self._next_key(self.rank, to), range(0, len(message), _LARGEST_VALUE)
        for number, start in enumerate(starts):
            self._store.set(f"{key}/{number}", message[start : start + _LARGEST_VALUE])
        self._store.set(key, str(len(starts)))

    def receive(self, sender: int, seconds: float) -> bytes | None:
        key, start = self._next_key(sender, self.rank), time.monotonic()
        while not self._store.check([key]):  # not `wait`, which logs errors and cannot be interrupted
            if (waited := time.monotonic() - start) > seconds:
                return None
            time.sleep(min(max(_SHORTEST_PAUSE, waited / 4), _LONGEST_PAUSE))
        return b"".join([self._take(f"{key}/{number}") for number in range(int(self._take(key)))])

    def _take(self, key: str) -> bytes:
        value: bytes = self._store.get(key)
        self._store.delete_key(key)
        return value


def _timeout() -> float:
    given = os.environ.get(TIMEOUT_VARIABLE, str(_TIMEOUT))
    try:
        if 0 < float(given) < math.inf:
            return float(given)
    except ValueError:
        pass
    raise UsageError(f"{TIMEOUT_VARIABLE} is {given!r}. Give a number of seconds, such as 300.")
