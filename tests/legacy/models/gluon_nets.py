"""Targets for MXNet Gluon 1.6 and 1.9."""

import mxnet as mx
from mxnet.gluon import nn


class ContractNet(nn.HybridBlock):
    def __init__(self, epsilon):
        super().__init__()
        self.fc1, self.norm = nn.Dense(6, in_units=4), nn.LayerNorm(epsilon=epsilon, in_channels=6)
        self.drop, self.fc2 = nn.Dropout(0.5), nn.Dense(3, in_units=6)

    def hybrid_forward(self, F, x):
        return self.fc2(self.drop(F.tanh(self.norm(self.fc1(x)))))


def contract_net(weights, epsilon):
    model = ContractNet(epsilon)
    model.initialize()
    for name, arrays in weights.items():
        for parameter, array in zip(getattr(model, name).collect_params().values(), arrays):
            parameter.set_data(mx.nd.array(array))
    return model


class Mix(nn.HybridBlock):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.scale = fault, 1.5
        if fault == "unsaved":
            self.scale = float(mx.nd.random.uniform(1, 2).asscalar())

    def hybrid_forward(self, F, x):
        return x * self.scale + (0.01 if self.fault == "hybrid" and F is mx.sym else 0)


def build(fault=None, hybridized=False):
    """Its shapes are deferred, as is usual in Gluon."""
    model = nn.HybridSequential()
    model.add(
        nn.Conv2D(4, 3), nn.BatchNorm(), nn.Activation("relu"), Mix(fault), nn.Dropout(0.2), nn.Dense(3)
    )
    model.initialize(mx.init.Normal(0.3))
    model.hybridize(hybridized)
    return model, mx.nd.random.normal(shape=(4, 2, 6, 6))
