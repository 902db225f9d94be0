"""The public functions: each checks its arguments, runs its checks and returns a report."""
