"""`length`: two models that agree on one batch are tried on other lengths, batch sizes and padding."""
