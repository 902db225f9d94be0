"""One call of a PyTorch model, with its layers or operators recorded."""
