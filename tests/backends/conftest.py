import os

import pytest

pytest.register_assert_rewrite("backends.contract")

# Keras picks its library once, as it is imported. test_keras_on_torch.py runs the other in a new process.
os.environ.setdefault("KERAS_BACKEND", "jax")
# Nearly all of these tests' time goes into compiling single primitives for tiny arrays.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
