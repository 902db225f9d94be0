"""Helpers that the back ends share with the worker.

They also run in the worker's interpreter, which may be Python 3.7 with NumPy and nothing else. So they use no
newer syntax, and of stillsame they import only `errors` and `wording`, by relative imports.
"""
