"""Public bugs, replayed on the releases that had them. `__main__` runs and scores them."""
