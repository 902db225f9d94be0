"""Carries a watch into the processes that a run starts, such as a DataLoader's, and their events back."""

from __future__ import annotations

import os
import pickle
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from multiprocessing import active_children
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from stillsame.backends.torch import private
from stillsame.backends.torch.rng.journal import Memory
from stillsame.backends.torch.rng.watch import Orders, Watch
from stillsame.backends.torch.state import generators
from stillsame.core.capabilities.rng import Event
from stillsame.core.interrupts import uninterrupted


class Workers:
    def __init__(self, orders: Orders, memory: Memory, paths: Mapping[int, str]) -> None:
        self._orders, self._memory, self._paths = orders, memory, paths
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._logs: dict[Path, BaseProcess] = {}
        self.unwatched = False

    @uninterrupted
    def starting(self, process: object) -> None:
        if not isinstance(process, BaseProcess):
            return
        if (target := private.process_target(process)) is None:
            self.unwatched = True
            return
        self._folder = self._folder or tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        number = len(self._logs) + 1
        log = Path(self._folder.name, str(number))
        log.touch()
        self._logs[log] = process
        orders = replace(self._orders, steps=False)
        private.set_process_target(process, _Watched(target, orders, number, log, self._memory, self._paths))

    @uninterrupted
    def finish(self) -> list[Event]:
        """A worker that lives on finds its log gone, and ends its watch."""
        alive = active_children()
        events = [
            replace(e, outlives=process in alive) for log, process in self._logs.items() for e in _read(log)
        ]
        self._logs.clear()
        if self._folder is not None:
            self._folder.cleanup()
        for event in events:
            if event.act == "draw":
                self._memory.drawn_from.setdefault(event.origin, set()).add(event.generator)
        return events


def _read(log: Path) -> Iterator[Event]:
    # Only this run's workers write there. The last record of one that still runs may be cut short.
    with log.open("rb") as file, suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(file)


@dataclass
class _Watched:
    target: Callable[..., Any]
    orders: Orders
    number: int
    log: Path
    memory: Memory | None = None
    """Only a forked worker has this."""
    paths: Mapping[int, str] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Watched, (self.target, self.orders, self.number, self.log)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if Watch.current is not None:
            Watch.current.end()
        memory = self.memory or Memory(numpy=generators.all_of_numpy())
        watch = Watch(
            self.orders, memory, self.paths, self._write, worker=self.number, spawned=self.memory is None
        )
        with watch.active():
            return self.target(*args, **kwargs)

    def _write(self, event: Event) -> None:
        try:
            with os.fdopen(os.open(self.log, os.O_WRONLY | os.O_APPEND), "ab") as file:
                pickle.dump(event, file)
        except FileNotFoundError:
            if Watch.current is not None:
                Watch.current.end()
