"""The Flax back ends: linen and nnx."""

SWITCHES = ("deterministic", "use_running_average")
"""The attributes and arguments through which Flax's layers are put into eval mode."""
