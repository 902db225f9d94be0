"""The summary() fault on real fastai2 without a GPU: float64 stands in for the CUDA device.

fastai2 hands dls.device to .to() for both batches and model, and .to() also takes a dtype, so the
same code path decides whether the model follows its data.
"""

import torch
from fastai2.basics import DataLoaders, Learner, MSELossFlat, TfmdDL
from fastai2.callback import hook  # noqa: F401  (adds Learner.summary)
from torch import nn


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 1))
    return model, (torch.randn(8, 3, 4, 4),)


def learner():
    model, (x,) = build()
    rows = [(image, image.mean().view(1)) for image in x]
    loaders = DataLoaders(*(TfmdDL(rows, bs=4, num_workers=0) for _ in range(2)), device=torch.float64)
    return Learner(loaders, model, loss_func=MSELossFlat(floatify=False))


def target():
    """For `stillsame check fastai2_summary.py:target`: the model and batch as summary() meets them."""
    learn = learner()
    return learn.model, learn.dls.train.one_batch()[:1]
