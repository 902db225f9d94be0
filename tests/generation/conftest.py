from cli.conftest import command  # noqa: F401
from targets.target_fixtures import save_tiny, workspace  # noqa: F401
