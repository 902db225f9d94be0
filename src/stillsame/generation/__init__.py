"""Judges a decoding loop against its model and settings. It needs NumPy and a `Decoder`, nothing more."""
