"""A torch model against its ports: `same` when right, and located and named when a default was kept."""

import pytest

pytest.importorskip("flax")
pytest.importorskip("keras")

import jax
import jax.numpy as jnp
import keras
import numpy as np
import torch
from backends import ports
from backends.ports import IMAGES, TOKENS
from torch import nn

import stillsame
from stillsame.backends.registry import runner_for
from stillsame.core.runner import Inputs

BLOCK, CONV_NET = ports.filled(ports.Block()), ports.filled(ports.ConvNet())
CHANNELS_LAST = IMAGES.permute(0, 2, 3, 1).numpy()


def cause(report):
    (finding,) = report.findings
    assert finding.confirmed
    return finding.kind, finding.where


def assert_jax_is_as_it_was():
    assert not jax.config.jax_enable_x64 and not jax.config.jax_disable_jit
    assert jnp.asarray(np.zeros(1)).dtype == "float32"
    assert not hasattr(ports.NnxBlock.__call__, "__wrapped__")


@pytest.mark.parametrize("port", [ports.linen_block, ports.nnx_block, ports.keras_block])
def test_a_right_port_of_a_block_is_the_same(port):
    report = stillsame.compare(BLOCK, port(), TOKENS)
    assert (report.verdict, report.notes) == ("same", [])
    assert_jax_is_as_it_was()


@pytest.mark.parametrize(("port", "default"), [(ports.linen_block, 1e-6), (ports.keras_block, 1e-3)])
def test_a_default_epsilon_is_named(port, default):
    report = stillsame.compare(BLOCK, port(default_epsilon=True), TOKENS)
    assert cause(report) == ("norm-epsilon", "norm")
    assert (report.findings[0].evidence["a"], report.findings[0].evidence["b"]) == (1e-5, default)


def test_the_default_gelu_of_jax_is_named():
    report = stillsame.compare(BLOCK, ports.nnx_block(gelu=jax.nn.gelu), TOKENS)
    assert cause(report) == ("activation-variant", "mlp.1")
    assert "b the tanh form of GELU" in report.findings[0].message


def test_with_the_port_first_the_place_is_one_of_its_own():
    port = ports.keras_block(gelu=lambda x: keras.activations.gelu(x, approximate=True))
    assert cause(stillsame.compare(port, BLOCK, TOKENS.numpy())) == ("activation-variant", "up")


@pytest.mark.parametrize("images", [IMAGES, CHANNELS_LAST], ids=["first", "last"])
@pytest.mark.parametrize("port", [ports.linen_conv_net, ports.keras_conv_net])
def test_channel_order_is_allowed_for(port, images):
    assert stillsame.compare(CONV_NET, port(), images).verdict == "same"


def test_the_side_whose_channels_were_moved_says_so():
    original, port = runner_for(CONV_NET, "a"), runner_for(ports.linen_conv_net(), "b")
    sides = {"a": original.fitted_to(port), "b": port.fitted_to(original)}
    assert not any(side.run(Inputs((IMAGES,))).failure for side in sides.values())
    assert [side.notes(name) for name, side in sides.items()] == [
        [],
        ["Channels were moved between first and last for b, in the inputs and output."],
    ]


def test_channel_order_is_found_where_both_orders_run():
    cube = IMAGES[:, :, :3, :3]
    assert stillsame.compare(CONV_NET, ports.linen_conv_net(), cube).verdict == "same"


def test_a_batch_norms_default_epsilon_is_named_from_either_side():
    port = ports.keras_conv_net(default_epsilon=True)
    assert cause(stillsame.compare(CONV_NET, port, IMAGES)) == ("norm-epsilon", "norm")
    assert cause(stillsame.compare(port, CONV_NET, IMAGES)) == ("norm-epsilon", "norm")


def test_same_padding_with_a_stride_is_named():
    port = ports.linen_conv_net(padding="SAME")
    assert cause(stillsame.compare(CONV_NET, port, IMAGES)) == ("setting", "conv.padding")
    assert cause(stillsame.compare(port, CONV_NET, IMAGES)) == ("padding-convention", "conv")


def test_a_jitted_function_is_a_side():
    assert stillsame.compare(CONV_NET, jax.jit(ports.linen_conv_net()), IMAGES).verdict == "same"


def test_a_function_may_convert_torchs_tensors_itself():
    assert stillsame.compare(nn.Tanh(), lambda x: jnp.tanh(x.numpy()), TOKENS).verdict == "same"
    assert stillsame.compare(nn.Tanh(), lambda x: jax.nn.sigmoid(x.numpy()), TOKENS).verdict == "differs"


def test_an_epsilon_taken_from_the_dtype_stays_the_native_one_in_float64():
    def normed(x):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + jnp.finfo(x.dtype).eps)

    assert stillsame.compare(nn.RMSNorm(ports.WIDTH), normed, TOKENS).verdict == "same"


def test_indices_are_the_same_in_32_bits():
    tokens = jnp.asarray(TOKENS.numpy())
    assert (
        stillsame.compare(lambda x: torch.argmax(x, -1), lambda x: jnp.argmax(x, -1), tokens).verdict
        == "same"
    )
    assert not stillsame.compare(lambda x: torch.argmax(x, -1), lambda x: jnp.argmin(x, -1), tokens)
