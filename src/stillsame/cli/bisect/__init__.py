"""Finds the first release of a package, or commit of a repository, at which a model changes."""
