from targets.target_fixtures import save_tiny, workspace  # noqa: F401
