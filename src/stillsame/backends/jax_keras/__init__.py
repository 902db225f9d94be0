"""What the Flax and Keras back ends share: one `Runner`, over a `Model` and an `Engine`.

A `Model` knows a library's layers, weights and files. An `Engine` knows the arrays that they compute on.
"""
