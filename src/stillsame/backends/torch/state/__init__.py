"""What a PyTorch model holds: listing it, remembering it and putting it back."""
