"""What the recorded runs tell of a difference that has no name of its own. Nothing here runs a model."""
