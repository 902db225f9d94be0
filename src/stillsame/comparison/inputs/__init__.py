"""Where each side gets inputs of its own: tells inputs that differ from models that differ."""
