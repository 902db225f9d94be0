from targets.target_fixtures import workspace  # noqa: F401
