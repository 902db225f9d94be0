"""Every use of an API that torch keeps private, in one file a topic.

A topic that can break has a `Need`, which tries its APIs out. Code that uses the topic calls `require()`
first, and where that raises `Unsupported`, the check is skipped.
"""

from stillsame.backends.torch.private.compiler import (
    BACKENDS,
    WRAPPERS,
    compiled_with,
    compiler_backend,
    compiler_is_loaded,
    forgotten_afterwards,
    is_compilers_error,
    never_quietly_eager,
    plain_call,
    without_compilation,
)
from stillsame.backends.torch.private.devices import SIMULATION, memory_of, without_cudnn, without_tf32
from stillsame.backends.torch.private.distributed import (
    BUFFER_SYNC,
    CHECKPOINTED,
    FSDP_INTERNALS,
    abandon_reduction,
    default_store,
    graph_is_open,
    limited_waits,
    parameter_groups,
    require_distributed,
)
from stillsame.backends.torch.private.frames import (
    COMPILATIONS,
    COMPILED_CALLS,
    being_compiled,
    is_compiled_call,
    is_compilers_entry,
)
from stillsame.backends.torch.private.modes import (
    OperatorMode,
    UncompiledMode,
    WatchingMode,
    without_functions,
    without_modes,
)
from stillsame.backends.torch.private.modules import (
    COMPILED_CALL,
    COMPILED_CHILD,
    COMPILED_FUNCTION,
    FORWARD_HOOKS,
    MODULE_INTERNALS,
    MODULES,
    hooks_of,
    is_compiled,
    register,
    registered,
    submodules,
    table_of_children,
    unwrapped,
)
from stillsame.backends.torch.private.needs import unsupported
from stillsame.backends.torch.private.operators import (
    OPERATORS,
    is_view,
    named_arguments,
    operator_name,
    tags,
    takes_dtype,
    written_tensors,
)
from stillsame.backends.torch.private.pretrained import built_from_config
from stillsame.backends.torch.private.processes import process_target, set_process_target
from stillsame.backends.torch.private.programs import LOADER_LOGS, has_guard_function, load_with_inner_loader
from stillsame.backends.torch.private.script import script_attributes, set_script_attribute
from stillsame.backends.torch.private.shards import is_collective, is_sharded, local, pieces
from stillsame.backends.torch.private.tensors import (
    TENSORS,
    as_parameter_like,
    as_subclass,
    base_of,
    generator_key,
    is_freed,
    storage_key,
    storage_pin,
)
from stillsame.backends.torch.private.valueless import FAKES, VALUELESS, Valueless, is_fake

__all__ = [
    "BACKENDS",
    "BUFFER_SYNC",
    "CHECKPOINTED",
    "COMPILATIONS",
    "COMPILED_CALL",
    "COMPILED_CALLS",
    "COMPILED_CHILD",
    "COMPILED_FUNCTION",
    "FAKES",
    "FORWARD_HOOKS",
    "FSDP_INTERNALS",
    "LOADER_LOGS",
    "MODULE_INTERNALS",
    "SIMULATION",
    "VALUELESS",
    "WRAPPERS",
    "OperatorMode",
    "UncompiledMode",
    "Valueless",
    "WatchingMode",
    "abandon_reduction",
    "as_parameter_like",
    "as_subclass",
    "base_of",
    "being_compiled",
    "built_from_config",
    "compiled_with",
    "compiler_backend",
    "compiler_is_loaded",
    "default_store",
    "forgotten_afterwards",
    "generator_key",
    "graph_is_open",
    "has_guard_function",
    "hooks_of",
    "is_collective",
    "is_compiled",
    "is_compiled_call",
    "is_compilers_entry",
    "is_compilers_error",
    "is_fake",
    "is_freed",
    "is_sharded",
    "is_view",
    "limited_waits",
    "load_with_inner_loader",
    "local",
    "memory_of",
    "named_arguments",
    "never_quietly_eager",
    "operator_name",
    "parameter_groups",
    "pieces",
    "plain_call",
    "process_target",
    "register",
    "registered",
    "require_basics",
    "require_distributed",
    "script_attributes",
    "set_process_target",
    "set_script_attribute",
    "storage_key",
    "storage_pin",
    "submodules",
    "table_of_children",
    "tags",
    "takes_dtype",
    "unsupported",
    "unwrapped",
    "without_compilation",
    "without_cudnn",
    "without_functions",
    "without_modes",
    "without_tf32",
    "written_tensors",
]


def require_basics() -> None:
    """What every run needs, to be watched and undone."""
    for need in (OPERATORS, TENSORS, MODULES):
        need.require()
