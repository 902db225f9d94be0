"""Judges a running server: against its source model, another server, or a trace of itself."""
