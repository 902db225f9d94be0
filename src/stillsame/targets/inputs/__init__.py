"""The inputs of a run: read from `--inputs`, returned by a target, or made for its model."""
