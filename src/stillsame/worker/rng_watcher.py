"""Calls a model again and again, as a program would, with nothing put back in between."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from ..errors import needs_gradients
from ..portable import generators, reachable
from ..portable.nested import within
from ..portable.values import LeafCopier, Tree, map_arrays, replaced
from .recorder import intercepting
from .rng_log import DrawHistory, DrawLog, rate_of, tried_out
from .snapshot import WorkerSnapshot
from .stage import ModelInState, set_mode, set_modes


class WorkerRngWatcher:
    def __init__(self, runner: ModelInState, inputs: dict[str, Any], training: bool) -> None:
        self._runner, self._inputs = runner, inputs
        framework = self._framework = runner.framework
        self._modules = runner.enter()
        if any(framework.is_training(module) != training for module in self._modules.values()):
            set_mode(framework, runner.model, training)
        held = reachable.everything(framework, [runner.model, *self._modules.values()])
        self._history = DrawHistory([value for value in held if generators.is_generator(framework, value)])
        self._mark: WorkerSnapshot | None = None
        self._salt = 0, 0
        self._replays: dict[Any, Tree] = {}
        rates = {p: rate_of(framework, m) for p, m in self._modules.items() if framework.is_training(m)}
        self._rates = {path: rate for path, rate in rates.items() if rate}
        self._sources: dict[str, str] = {}
        """For the dropouts that moved no generator that can be read: where their numbers come from."""
        if self._rates:
            self._try_out_dropouts()

    def mark(self) -> None:
        self._mark = WorkerSnapshot(
            self._framework, self._runner.model, self._runner.state.snapshot, with_generators=False
        )

    def sample(self, take: dict[str, Any]) -> dict[str, Any]:
        framework, model = self._framework, self._runner.model
        if take["rewind"] and self._mark:
            self._mark.restore()
        self._salt = (self._salt[0], self._salt[1] + 1) if take["seed"] is None else (take["seed"], 0)
        if take["seed"] is not None:
            generators.seed_all(self._runner.stage.frameworks, take["seed"])
        with ExitStack() as stack:
            if take["eval_mode"]:
                stack.callback(
                    set_modes,
                    framework,
                    model,
                    {p: framework.is_training(m) for p, m in self._modules.items()},
                )
                set_mode(framework, model, False)
            return (
                self._watched(take["steered"])
                if take["watch"]
                else {"result": LeafCopier(framework).tree(self._call())}
            )

    def compilations(self, calls: int) -> list[int]:
        return self._framework.compilations(self._call, calls)

    def _call(self, watch: AbstractContextManager[Any] | None = None) -> Any:
        given = self._runner.prepare(self._inputs, self._modules)  # unwatched: a reset may well seed
        with watch or nullcontext():
            try:
                return self._framework.call(self._runner.model, *given)
            except RuntimeError as error:
                if not needs_gradients(error):
                    raise
            return self._framework.call(self._runner.model, *given, gradients=True)  # it differentiates

    @contextmanager
    def _intercepting(self, around: Callable[..., Any], log: DrawLog | None = None) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self._framework.unfused(list(self._modules.values())))
            stack.enter_context(intercepting(self._framework, self._modules, around))
            stack.enter_context(log.watching() if log else nullcontext())
            yield

    def _watched(self, steered: list[Any]) -> dict[str, Any]:
        framework = self._framework
        log = DrawLog(framework, self._history, steered, self._salt)
        found: dict[str, dict[str, Any]] = {}
        steps: list[Any] = []

        def around(path: str, module: Any, plain: Any, args: Any, kwargs: Any) -> Any:
            log.look()
            log.layers.append((path, module))
            try:
                draws, given = log.draws, _fingerprint(LeafCopier(framework).tree((args, kwargs)))
                output = plain(module, *args, **kwargs)
                if path in self._rates and framework.is_training(module):
                    output = self._after_dropout(log, path, output, (len(steps), given))
                    self._note_dropout(found, log.site(), module, drew=log.draws > draws)
                log.look()
                steps.append([log.site(), given, _fingerprint(LeafCopier(framework).tree(output))])
                return output
            finally:
                log.layers.pop()

        output = self._call(self._intercepting(around, log))
        return {
            "result": LeafCopier(framework).tree(output),
            "events": log.events,
            "dropouts": list(found.values()),
            "steps": steps,
            "compiled": framework.has_compiled(list(self._modules.values())),
        }

    def _after_dropout(self, log: DrawLog, path: str, output: Any, call: tuple[int, int]) -> Any:
        if self._sources.get(path) == "global":
            self._framework.count_draw()
        elif self._sources.get(path) == "own":
            result = LeafCopier(self._framework).tree(output)
            if log.steers_hidden_draw():  # it cannot be seeded, so each seed keeps the first draw it got
                result = self._replays.setdefault((log.salt, path, call), result)
                output = replaced(self._framework, output, result)
            log.hidden_draw(_fingerprint(result))
        log.look()
        return output

    def _note_dropout(self, found: dict[str, Any], site: dict[str, Any], module: Any, *, drew: bool) -> None:
        path = site["module"]
        setting, rate = self._rates[path]
        dead = not drew and self._sources.get(path) == "nowhere" and not found.get(path, {}).get("drew")
        why = "single-layer" if self._framework.stacked_layers(module) == 1 else None
        found[path] = {"site": site, "setting": setting, "rate": rate, "drew": not dead, "why": why}

    def _try_out_dropouts(self) -> None:
        """In a run of its own, since trying a layer out seeds the generators."""
        framework, busy = self._framework, False

        def around(path: str, module: Any, plain: Any, args: Any, kwargs: Any) -> Any:
            nonlocal busy
            if busy or path not in self._rates or path in self._sources:
                return plain(module, *args, **kwargs)
            # A layer may write into its arguments, so each try gets its own.
            kept, before = (
                map_arrays(framework, framework.copy, (args, kwargs)),
                WorkerSnapshot(framework, module),
            )
            log = DrawLog(framework, DrawHistory(list(self._history.held)), [], self._salt)
            log.start()
            output = plain(module, *args, **kwargs)
            log.look()
            inner = [source for other, source in self._sources.items() if within(other, path)]
            if log.draws or {"own", "global"}.intersection(inner):
                self._sources[path] = "seen"
                return output

            def call() -> Any:
                own_args, own_kwargs = map_arrays(framework, framework.copy, kept)
                return plain(module, *own_args, **own_kwargs)

            after, busy = WorkerSnapshot(framework, module, before), True
            before.restore()
            self._sources[path] = tried_out(framework, module, self._rates[path][1], call)
            after.restore()
            busy = False
            return output

        start = WorkerSnapshot(framework, self._runner.model, self._runner.state.snapshot)
        self._call(self._intercepting(around))
        start.restore()


def _fingerprint(tree: Tree) -> int:
    checksum = 0
    for kind, value, _ in tree.values():
        checksum = zlib.crc32(value.tobytes() if kind == "array" else ascii(value).encode(), checksum)
    return checksum
