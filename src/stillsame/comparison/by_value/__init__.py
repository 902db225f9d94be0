"""Locates and names a difference by values, for sides whose layers have other names or none."""
