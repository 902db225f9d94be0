"""A whole back end, for a file format of its own: a stack of layers in an archive, run by NumPy."""

import json

import numpy as np

from stillsame.backends.adapters import OutputsOnly
from stillsame.core.runner import RunnerInfo


def linear(x, weight, bias):
    return x @ weight.T + bias


def layer_norm(x, weight, bias, epsilon):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(centred.var(-1, keepdims=True) + epsilon) * weight + bias


LAYERS = {"linear": linear, "layer_norm": layer_norm, "tanh": np.tanh}


def save(path, layers):
    """`layers` is a list of each one's kind and arrays."""
    arrays = {f"{i}.{j}": array for i, (_, own) in enumerate(layers) for j, array in enumerate(own)}
    with path.open("wb") as file:
        np.savez(file, layers=json.dumps([(kind, len(own)) for kind, own in layers]), **arrays)
    return path


class NumpyNet(OutputsOnly):
    info = RunnerInfo("numpy", "a .npnet file", "float32", exported=True)
    input_names = ("x",)

    def __init__(self, path):
        self.archive = np.load(path)
        self.layers = json.loads(self.archive["layers"].item())

    def outputs(self, inputs):
        x = inputs["x"].astype(np.float32)
        for i, (kind, arrays) in enumerate(self.layers):
            x = LAYERS[kind](x, *(self.archive[f"{i}.{j}"] for j in range(arrays)))
        return {"y": x}

    def close(self):
        self.archive.close()
