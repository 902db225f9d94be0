import pytest

pytest.importorskip("keras")

import keras
from backends import contract

from stillsame.backends.registry import runner_for


class Net(keras.Model):
    def __init__(self, epsilon, **options):
        super().__init__(**options)
        self.fc1, self.norm = keras.layers.Dense(6), keras.layers.LayerNormalization(epsilon=epsilon)
        self.drop, self.fc2 = keras.layers.Dropout(0.5), keras.layers.Dense(3)

    def call(self, x):
        return self.fc2(self.drop(keras.ops.tanh(self.norm(self.fc1(x)))))


class TestKeras(contract.Contract):
    promised = frozenset(contract.GROUPS) - {contract.Copies, contract.Moves, contract.Differentiates}

    def runner(self, *, seed=0, epsilon=contract.EPSILON):
        model = Net(epsilon)
        model(contract.X)
        for name, (weight, bias) in contract.weights(seed).items():
            getattr(model, name).set_weights([weight.T, bias])
        return runner_for(model, "model")
