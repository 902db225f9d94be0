"""Two torch models, each with its ports to linen, nnx and Keras. A port is right unless told otherwise."""

from functools import partial

import jax
import keras
import numpy as np
import torch
from flax import linen, nnx
from torch import nn

WIDTH, HEADS, HIDDEN, LENGTH = 8, 2, 12, 5
TOKENS = torch.randn(3, LENGTH, WIDTH, generator=torch.Generator().manual_seed(1)) / 2
IMAGES = torch.randn(2, 3, 6, 6, generator=torch.Generator().manual_seed(2))


def filled(model):
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            drawn = torch.randn(tensor.shape, generator=generator) * 0.3
            tensor.copy_(drawn.abs() + 0.5 if "var" in name or name.endswith("norm.weight") else drawn)
    return model.eval()


def arrays(model):
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        self.norm = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH))

    def forward(self, x):
        x = x + self.attention(x, x, x)[0]
        return x + self.mlp(self.norm(x))


def block_parameters():
    w, heads = arrays(filled(Block())), (HEADS, WIDTH // HEADS)
    thirds = zip(
        np.split(w["attention.in_proj_weight"], 3), np.split(w["attention.in_proj_bias"], 3), strict=True
    )
    attention = {
        name: {"kernel": weight.T.reshape(WIDTH, *heads), "bias": bias.reshape(heads)}
        for name, (weight, bias) in zip(("query", "key", "value"), thirds, strict=True)
    }
    out = {
        "kernel": w["attention.out_proj.weight"].T.reshape(*heads, WIDTH),
        "bias": w["attention.out_proj.bias"],
    }
    return {
        "mha": {**attention, "out": out},
        "ln": {"scale": w["norm.weight"], "bias": w["norm.bias"]},
        "up": {"kernel": w["mlp.0.weight"].T, "bias": w["mlp.0.bias"]},
        "down": {"kernel": w["mlp.2.weight"].T, "bias": w["mlp.2.bias"]},
    }


EXACT_GELU = partial(jax.nn.gelu, approximate=False)


class LinenBlock(linen.Module):
    gelu: callable
    norm: dict

    @linen.compact
    def __call__(self, x):
        x = x + linen.MultiHeadDotProductAttention(HEADS, name="mha")(x)
        hidden = linen.Dense(HIDDEN, name="up")(linen.LayerNorm(**self.norm, name="ln")(x))
        return x + linen.Dense(WIDTH, name="down")(self.gelu(hidden))


def linen_block(*, gelu=EXACT_GELU, default_epsilon=False):
    module = LinenBlock(gelu, {} if default_epsilon else {"epsilon": 1e-5})
    return module.bind({"params": block_parameters()})


class NnxBlock(nnx.Module):
    def __init__(self, gelu, norm):
        made = {"rngs": nnx.Rngs(0), "kernel_init": nnx.initializers.zeros}
        self.mha = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, **made)
        self.ln, self.gelu = nnx.LayerNorm(WIDTH, **norm, rngs=made["rngs"]), gelu
        self.up, self.down = nnx.Linear(WIDTH, HIDDEN, **made), nnx.Linear(HIDDEN, WIDTH, **made)

    def __call__(self, x):
        x = x + self.mha(x)
        return x + self.down(self.gelu(self.up(self.ln(x))))


def nnx_block(*, gelu=EXACT_GELU, default_epsilon=False):
    model = NnxBlock(gelu, {} if default_epsilon else {"epsilon": 1e-5})
    nnx.update(model, jax.device_put(block_parameters()))
    return model


def keras_block(*, gelu="gelu", default_epsilon=False):
    layers, tokens = keras.layers, keras.Input((LENGTH, WIDTH))
    zeros = {"kernel_initializer": "zeros"}
    x = tokens + layers.MultiHeadAttention(HEADS, WIDTH // HEADS, name="mha", **zeros)(tokens, tokens)
    normed = layers.LayerNormalization(**({} if default_epsilon else {"epsilon": 1e-5}), name="ln")(x)
    hidden = layers.Dense(HIDDEN, activation=gelu, name="up", **zeros)(normed)
    model = keras.Model(tokens, x + layers.Dense(WIDTH, name="down", **zeros)(hidden))
    for name, held in block_parameters().items():
        parts = held.values() if name == "mha" else [held]
        model.get_layer(name).set_weights([array for part in parts for array in part.values()])
    return model


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3, stride=2, padding=1), nn.BatchNorm2d(4)
        self.head = nn.Conv2d(4, 5, 1)

    def forward(self, x):
        return self.head(torch.relu(self.norm(self.conv(x))))


def conv_variables():
    w = arrays(filled(ConvNet()))
    convolutions = {
        name: {"kernel": w[f"{name}.weight"].transpose(2, 3, 1, 0), "bias": w[f"{name}.bias"]}
        for name in ("conv", "head")
    }
    return {
        "params": {**convolutions, "norm": {"scale": w["norm.weight"], "bias": w["norm.bias"]}},
        "batch_stats": {"norm": {"mean": w["norm.running_mean"], "var": w["norm.running_var"]}},
    }


class LinenConvNet(linen.Module):
    padding: object = 1

    @linen.compact
    def __call__(self, x, train=False):
        x = linen.Conv(4, (3, 3), strides=2, padding=self.padding, name="conv")(x)
        x = linen.BatchNorm(use_running_average=not train, name="norm")(x)
        return linen.Conv(5, (1, 1), name="head")(linen.relu(x))


def linen_conv_net(**fields):
    return partial(LinenConvNet(**fields).apply, conv_variables())


def keras_conv_net(*, default_epsilon=False):
    layers, variables = keras.layers, conv_variables()
    model = keras.Sequential(
        [
            keras.Input((6, 6, 3)),
            layers.ZeroPadding2D(1),
            layers.Conv2D(4, 3, strides=2, name="conv", kernel_initializer="zeros"),
            layers.BatchNormalization(**({} if default_epsilon else {"epsilon": 1e-5}), name="norm"),
            layers.ReLU(),
            layers.Conv2D(5, 1, name="head", kernel_initializer="zeros"),
        ]
    )
    for name, held in variables["params"].items():
        model.get_layer(name).set_weights([*held.values(), *variables["batch_stats"].get(name, {}).values()])
    return model
