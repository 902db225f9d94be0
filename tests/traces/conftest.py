from cli.conftest import command, workspace  # noqa: F401
