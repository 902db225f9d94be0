"""What a run produced, as NumPy data that needs no framework to read."""
