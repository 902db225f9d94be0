"""Programs from torch.export and TorchScript files, called by the names of their inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export.graph_signature import ConstantArgument, InputKind, TensorArgument

from stillsame.backends.torch import private
from stillsame.backends.torch.archives import require_intact, require_plain_data, silenced
from stillsame.backends.torch.runner import TorchRunner
from stillsame.core.runner import Inputs, Runner
from stillsame.core.values import Tree
from stillsame.errors import NotApplicable, UsageError, one_line
from stillsame.wording import count, listing


@dataclass(frozen=True)
class ExportedRunner(TorchRunner):
    """A graph accepts its inputs only as they were passed to the exporter, so they are rearranged."""

    arguments: tuple[str, ...] = ()
    positional: int = 0
    """How many of the arguments it takes by position."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """Values that the exporter fixed, or that the signature supplies."""
    shapes: dict[str, list[int | None]] = field(default_factory=dict)

    @property
    def input_shapes(self) -> dict[str, list[int | None] | None]:
        return {name: self.shapes.get(name) for name in self.arguments if name not in self.defaults}

    def prepare(self, inputs: Inputs) -> Inputs:
        return super().prepare(self.arranged(inputs))

    def edited_inputs(self, inputs: Inputs, values: Tree) -> Inputs:
        return super().edited_inputs(self.arranged(inputs), values)

    def call_mistake(self, inputs: Inputs, error: str, *, rank: bool) -> str | None:
        takes = listing(self.arguments) or "none"
        if len(inputs.args) > len(self.arguments):
            return f"the inputs are {count(len(inputs.args), 'argument')}, but the graph takes {takes}."
        if missing := [name for name in self.arguments if name not in self._named(inputs)]:
            return f"the inputs lack {listing(missing)}; the graph takes {takes}. Add what is missing."
        return super().call_mistake(self.arranged(inputs), error, rank=rank)

    def _other(self, model: object) -> TorchRunner:
        other = super()._other(model)
        return replace(self, **{part.name: getattr(other, part.name) for part in fields(other)})

    def _named(self, inputs: Inputs) -> dict[str, Any]:
        named = dict(zip(self.arguments, inputs.args, strict=False))
        if known := {name: value for name, value in inputs.kwargs.items() if name in self.arguments}:
            return {**self.defaults, **named, **known}
        # A tracer may make up names of its own, and then only the order is left.
        lacking = [name for name in self.input_shapes if name not in named]
        given = [value for value in inputs.kwargs.values() if not isinstance(value, bool | str | None)]
        by_order = dict(zip(lacking, given, strict=True)) if len(lacking) == len(given) else {}
        return {**self.defaults, **named, **by_order}

    def arranged(self, inputs: Inputs) -> Inputs:
        named = self._named(inputs)
        if len(inputs.args) > len(self.arguments) or len(named) < len(self.arguments):
            return inputs
        return Inputs(
            tuple(named[name] for name in self.arguments[: self.positional]),
            {name: named[name] for name in self.arguments[self.positional :]},
        )


@dataclass(frozen=True)
class ProgramRunner(ExportedRunner):
    def in_train_mode(self) -> Runner:
        raise NotApplicable("an exported program keeps the mode that it was exported in")

    def after_mode_switch(self) -> Runner:
        return self.in_train_mode()

    def trained(self, inputs: Inputs, steps: int, *, train_mode: bool, gradients: bool) -> Runner:
        return self.in_train_mode()

    def save(self, how: str | Callable[[Any, Path], object], path: Path) -> Runner:
        if how == "pickle":  # torch refuses it, or as in 2.6 writes a copy that cannot run
            raise NotApplicable("an exported program is saved with torch.export.save, not pickled")
        return super().save(how, path)


def open_script(path: Path) -> ExportedRunner:
    require_intact(path)
    try:
        with silenced():
            module = torch.jit.load(str(path), map_location=None if torch.cuda.is_available() else "cpu")
        arguments = module.forward.schema.arguments[1:]
    except Exception as error:  # the loader has no error type of its own
        raise UsageError(
            f"{path} cannot be loaded as TorchScript ({one_line(error, 200)}). Save it again, with a "
            "forward method; if it has custom operators, import their library first."
        ) from None
    defaults = {a.name: a.default_value for a in arguments if a.has_default_value()}
    return ExportedRunner(module, arguments=tuple(a.name for a in arguments), defaults=defaults)


def open_program(path: Path, trust_pickle: bool) -> ExportedRunner:
    require_intact(path)
    if not trust_pickle:
        require_plain_data(path)
    try:
        with silenced(), path.open("rb") as file:  # given a name, the loader insists on the suffix
            program = torch.export.load(file)
    except Exception as error:  # the loader has no error type of its own
        raise UsageError(
            f"{path} cannot be loaded by torch {torch.__version__} ({one_line(_cause(path, error), 200)}). "
            "Export it again with this version; if it has custom operators or output classes, "
            "import their library first."
        ) from None
    return of_program(program)


def _cause(path: Path, error: BaseException) -> BaseException:
    """The public loader only logs what its inner one raised."""
    if "check the warnings" in str(error):
        try:
            with silenced(), path.open("rb") as file:
                private.load_with_inner_loader(file)
        except Exception as inner:
            error = inner
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def of_program(program: Any) -> ExportedRunner:
    try:
        with silenced():
            module: nn.Module = program.module()
    except Exception as error:
        raise UsageError(
            f"The exported program cannot be run ({one_line(error)}). Export it again."
        ) from None
    for part in module.modules():
        part.training = False  # the flag has no effect on a graph, and its eval() raises
    if private.has_guard_function(module):  # with the same limits, and no SymPy objects that defy copying
        vars(module)["range_constraints"] = {}
    specs = program.graph_signature.input_specs
    leaves = [spec.arg for spec in specs if spec.kind == InputKind.USER_INPUT]
    args, kwargs = program.call_spec.in_spec.unflatten(leaves)
    own_names = program.module_call_graph[0].signature.forward_arg_names or []
    names = [*(own_names[i] if i < len(own_names) else f"arg_{i}" for i in range(len(args))), *kwargs]
    arguments = dict(zip(names, [*args, *kwargs.values()], strict=True))
    defaults = {name: arg.value for name, arg in arguments.items() if isinstance(arg, ConstantArgument)}
    examples = {node.name: node.meta.get("val") for node in program.graph.nodes}
    shapes = {
        name: [size if isinstance(size, int) else None for size in examples[arg.name].shape]
        for name, arg in arguments.items()
        if isinstance(arg, TensorArgument)
    }
    runner = ProgramRunner(
        module, arguments=tuple(names), positional=len(args), defaults=defaults, shapes=shapes
    )
    # For callers that use the module directly, as the summary does.
    module.register_forward_pre_hook(
        partial(_rearrange, replace(runner, model=None)), prepend=True, with_kwargs=True
    )
    return runner


def _rearrange(runner: ExportedRunner, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    inputs = runner.arranged(Inputs(args, kwargs))
    return inputs.args, inputs.kwargs
