"""Traces of one model in torch, Flax and Keras."""

import pytest

pytest.importorskip("flax")
pytest.importorskip("keras")

from backends import ports
from traces.trace_nets import diffed

CHANNELS_LAST = ports.IMAGES.permute(0, 2, 3, 1).numpy()


@pytest.mark.parametrize(
    ("port", "default_gelu"),
    [(ports.linen_block, ports.linen.gelu), (ports.keras_block, ports.jax.nn.gelu)],
    ids=["flax", "keras"],
)
def test_a_port_is_same_unless_it_keeps_a_default_of_its_framework(tmp_path, port, default_gelu):
    def found(**slips):
        report = diffed(
            tmp_path, ports.filled(ports.Block()), port(**slips), ports.TOKENS, ports.TOKENS.numpy()
        )
        return report.verdict, [(finding.kind, finding.where) for finding in report.findings]

    assert found() == ("same", [])
    assert found(default_epsilon=True) == ("differs", [("norm-epsilon", "norm.eps")])
    assert found(gelu=default_gelu) == ("differs", [("activation-variant", "mlp.1")])


def test_a_channels_last_port(tmp_path):
    def report(**slips):
        model = ports.filled(ports.ConvNet())
        return diffed(tmp_path, model, ports.keras_conv_net(**slips), ports.IMAGES, CHANNELS_LAST)

    assert report().verdict == "same", report()
    assert report(default_epsilon=True).findings[0].where == "norm.eps"
