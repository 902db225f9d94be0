import os
import sys

import pytest

pytest.register_assert_rewrite("backends.contract")

# Keras picks its library once, as it is imported. test_keras_on_torch.py runs the other in a new process.
os.environ.setdefault("KERAS_BACKEND", "jax")
# Nearly all of these tests' time goes into compiling single primitives for tiny arrays.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")

if sys.version_info < (3, 11):  # the jax extra installs nothing there
    collect_ignore_glob = ["test_flax*.py", "test_keras*.py", "test_across.py"]
