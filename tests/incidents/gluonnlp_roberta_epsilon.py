"""gluon-nlp issue 1183: 0.9.0 and 0.9.1 ignore layer_norm_eps in the encoder's first LayerNorm."""

import gluonnlp
import mxnet as mx
import numpy as np
from gluonnlp.model import BERTEncoder


class BatchFirst(mx.gluon.Block):
    """0.8 takes (batch, time) and 0.9 takes (time, batch); this gives both the same interface."""

    def __init__(self):
        super().__init__()
        self.encoder = BERTEncoder(
            num_layers=2,
            units=16,
            hidden_size=32,
            max_length=8,
            num_heads=2,
            dropout=0.0,
            layer_norm_eps=1e-5,
        )  # RoBERTa's epsilon

    def forward(self, x):
        if gluonnlp.__version__.startswith("0.8"):
            return self.encoder(x)[0]
        return self.encoder(x.swapaxes(0, 1))[0].swapaxes(0, 1)


def build():
    model = BatchFirst()
    model.initialize()
    inputs = (mx.nd.array(np.random.RandomState(0).normal(0, 0.05, (3, 5, 16))),)
    model(*inputs)
    for name, parameter in model._collect_params_with_prefix().items():
        if name.endswith("weight"):
            parameter.set_data(mx.nd.array(np.random.RandomState(1).normal(0, 0.05, parameter.shape)))
    return model, inputs
