import pytest

pytest.importorskip("flax")

import jax.numpy as jnp
from backends import contract
from flax import linen, nnx

from stillsame.backends.registry import runner_for


def parameters(seed):
    (w1, b1), (scale, shift), (w2, b2) = (map(jnp.asarray, pair) for pair in contract.weights(seed).values())
    return {
        "fc1": {"kernel": w1.T, "bias": b1},
        "norm": {"scale": scale, "bias": shift},
        "fc2": {"kernel": w2.T, "bias": b2},
    }


class LinenNet(linen.Module):
    epsilon: float

    @linen.compact
    def __call__(self, x, train=False):
        x = jnp.tanh(linen.LayerNorm(self.epsilon, name="norm")(linen.Dense(6, name="fc1")(x)))
        return linen.Dense(3, name="fc2")(linen.Dropout(0.5, name="drop")(x, deterministic=not train))


class NnxNet(nnx.Module):
    def __init__(self, epsilon):
        rngs, zeros = nnx.Rngs(0), nnx.initializers.zeros
        self.fc1 = nnx.Linear(4, 6, kernel_init=zeros, rngs=rngs)
        self.norm = nnx.LayerNorm(6, epsilon=epsilon, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)
        self.fc2 = nnx.Linear(6, 3, kernel_init=zeros, rngs=rngs)

    def __call__(self, x):
        return self.fc2(self.drop(jnp.tanh(self.norm(self.fc1(x)))))


class TestLinen(contract.Contract):
    promised = frozenset(contract.GROUPS) - {contract.Copies, contract.Moves, contract.Differentiates}

    def runner(self, *, seed=0, epsilon=contract.EPSILON):
        return runner_for(LinenNet(epsilon).bind({"params": parameters(seed)}), "model")


class TestNnx(contract.Contract):
    promised = frozenset(contract.GROUPS) - {contract.Moves, contract.Differentiates}

    def runner(self, *, seed=0, epsilon=contract.EPSILON):
        model = NnxNet(epsilon)
        nnx.update(model, parameters(seed))
        model.eval()
        return runner_for(model, "model")
