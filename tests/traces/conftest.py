import backends.conftest  # noqa: F401 (it sets up Keras and JAX)
from cli.conftest import command, workspace  # noqa: F401
