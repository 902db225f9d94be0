"""A regular package, or in a benchmark benchmarks/deployed.py would hide it."""
