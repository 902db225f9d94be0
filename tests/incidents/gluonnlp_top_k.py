"""gluonnlp's SequenceSampler takes argsort (token ids) for ranks, so top_k keeps the wrong tokens."""

import gluonnlp
import mxnet as mx
import numpy as np

LOGITS = np.random.RandomState(0).normal(0, 2, 200).astype("float32")
LOGITS[0] = -50  # the end token
START = 7


def fixed_decoder(tokens, states):
    return mx.nd.array(np.tile(LOGITS, (tokens.shape[0], 1))), states


def build(top_k=5):
    sampler = gluonnlp.model.SequenceSampler(
        beam_size=20, decoder=fixed_decoder, eos_id=0, max_length=20, top_k=top_k
    )
    return sampler, (mx.nd.array([START], dtype="int32"), [mx.nd.zeros((1, 1))])


def target(top_k=5):
    """For `stillsame check gluonnlp_top_k.py:target`."""
    sampler, _ = build(top_k)

    def generate(prompt):
        samples = sampler(mx.nd.array(prompt[-1:], dtype="int32"), [mx.nd.zeros((1, 1))])[0]
        return (
            list(prompt) + samples.asnumpy()[0, 0, 1:-1].tolist()
        )  # without the echo and the forced end token

    def logits(ids):
        return np.broadcast_to(LOGITS, tuple(ids.shape) + LOGITS.shape)

    return {"model": logits, "prompt": [START], "generate": generate, "settings": {"top_k": top_k}}
