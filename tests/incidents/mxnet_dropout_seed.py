"""On a CPU, which MXNet dropouts obey mx.random.seed? (mxnet 1.6.0 or 1.9.1)"""

import mxnet as mx
from mxnet import gluon

KINDS = {
    "Dropout": lambda: gluon.nn.Dropout(0.5),
    "RNN": lambda: gluon.rnn.RNN(16, 2, dropout=0.5, input_size=8),
    "GRU": lambda: gluon.rnn.GRU(16, 2, dropout=0.5, input_size=8),
    "LSTM": lambda: gluon.rnn.LSTM(16, 2, dropout=0.5, input_size=8),
}


def build(kind="LSTM"):
    mx.random.seed(0)
    model = KINDS[kind]()
    model.initialize(mx.init.Uniform(0.5))
    return model, (mx.nd.ones((5, 3, 8)),)
