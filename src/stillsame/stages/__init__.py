"""Judges what runs before and after the network. `judge.py` is the way in, and `source.py` what it reads."""

CHECKS = ("tokenizer", "chat-template", "preprocessing", "postprocessing", "generation-config", "config")
