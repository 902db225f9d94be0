"""gluonnlp's GPT-2 used GELU() (erf) in 0.8.x and GELU(approximate=True) (tanh) in 0.9.

The PyPI package has the GELU block but not the GPT-2 script, so this is a small stack of GPT-2
style feed-forward blocks.
"""

import gluonnlp
import mxnet as mx
import numpy as np
from gluonnlp.model.block import GELU
from mxnet.gluon import nn


def gpt2_activation():
    return GELU() if gluonnlp.__version__.startswith("0.8") else GELU(approximate=True)


def fill(model):
    draw = np.random.RandomState(0)  # the same weights under every version
    model.initialize()
    for _, parameter in sorted(model._collect_params_with_prefix().items()):
        parameter.set_data(mx.nd.array(draw.normal(0, 0.3, parameter.shape)))


def build(activation=gpt2_activation):
    model = nn.HybridSequential()
    for _ in range(2):
        model.add(
            nn.LayerNorm(in_channels=16),
            nn.Dense(64, in_units=16, flatten=False),
            activation(),
            nn.Dense(16, in_units=64, flatten=False),
        )
    fill(model)
    return model, (mx.nd.array(np.random.RandomState(1).normal(size=(2, 5, 16))),)
