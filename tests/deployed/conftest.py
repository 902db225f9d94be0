import functools
from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("gguf") and find_spec("transformers") else ["test_*.py"]


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """From a model type to the folder of a tiny model."""
    from deployed.gguf_files import tiny_folder

    return functools.cache(
        lambda model_type="llama": tiny_folder(tmp_path_factory.mktemp("tiny"), model_type)
    )


@pytest.fixture(scope="session")
def converted(tiny, tmp_path_factory):
    """From a model type, a GGUF type and a fault to the path of such a file."""
    from deployed.gguf_files import write_gguf

    @functools.cache
    def convert(model_type="llama", kind="F16", fault=None):
        return write_gguf(tiny(model_type), tmp_path_factory.mktemp("gguf") / "model.gguf", kind, fault)

    return convert
