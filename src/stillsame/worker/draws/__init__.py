"""Watches a model's random draws, for the `seeding` and `cost` checks."""
