"""Exported files, each run by its own runtime."""
