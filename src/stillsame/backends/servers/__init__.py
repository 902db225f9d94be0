"""Clients of inference servers. `discovery.connect` picks one by asking the server what it is."""
