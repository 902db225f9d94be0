"""Every case, by its class's name. The libraries under test are imported only inside each step's process."""

from real_bugs.case import Case
from real_bugs.cases import adapters, exports, gguf_files, held_out, networks, stages

CASES = {
    name: value()
    for module in (networks, stages, adapters, exports, gguf_files, held_out)
    for name, value in vars(module).items()
    if isinstance(value, type) and issubclass(value, Case) and hasattr(value, "report")
}
HELD_OUT = [name for name, case in CASES.items() if case.__module__ == held_out.__name__]
