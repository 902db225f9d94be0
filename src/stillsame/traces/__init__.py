"""Traces: what is kept of a run, its file, and the judging of two. docs/traces.md defines the format."""
