"""Carries out a back end's steps in another interpreter. It records, and never judges.

That interpreter may be Python 3.7 with NumPy and nothing else. So this package uses no newer syntax, and
of stillsame it imports only `portable`, `errors` and `wording`. Imports are relative, as it runs under
another name.
"""
