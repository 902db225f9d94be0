"""WeightDropout on the real library: fastai 1.0.60 (bug) or 1.0.61 (fixed), torch 1.4.0.

On a CPU, .to("cpu") copies nothing, so the raw weight and the LSTM's cached weight keep sharing
memory and the bug stays hidden. A move to a GPU gives each its own memory. The lossless round trip
.double().float() does the same here, and stands in for Learner's model.to("cuda").
"""

import torch
from fastai.text.learner import get_language_model
from fastai.text.models.awd_lstm import AWD_LSTM, awd_lstm_lm_config

VOCAB = 20
TOKENS = (torch.arange(13)[None] + 3 * torch.arange(4)[:, None]) % (VOCAB - 2) + 2


def build(steps=60, seed=0, reallocate=True):
    """A tiny trained language model. Call model.reset() before each forward."""
    torch.manual_seed(seed)
    config = dict(awd_lstm_lm_config, emb_sz=16, n_hid=24, n_layers=2)
    model = get_language_model(AWD_LSTM, VOCAB, config=config, drop_mult=0.5)
    if reallocate:
        model.double().float()
    optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(steps):
        model.train().reset()
        optimiser.zero_grad()
        loss_of(model(TOKENS[:, :-1])[0]).backward()
        optimiser.step()
    return model.eval(), (TOKENS[:, :-1],)


def target():
    """For `stillsame check fastai_weight_dropout.py:target`."""
    model, inputs = build()
    return {
        "model": model,
        "inputs": inputs,
        "fresh": lambda: build(steps=0, seed=1)[0],
        "reset": lambda m: m.reset(),
    }


def loss_of(logits):
    return torch.nn.functional.cross_entropy(logits.reshape(-1, VOCAB), TOKENS[:, 1:].reshape(-1))
