"""All that a call could leave changed, in a form that compares with ==."""

import io
import os
import random
import signal
import sys
import tempfile
import time
import warnings

import numpy as np
import torch


def of_model(model, *inputs):
    tensors = [*model.parameters(), *model.buffers(), *inputs]
    return {
        "tensors": [
            (id(t), type(t), t.dtype, t.requires_grad, t.grad is None, t.data.data_ptr(), t.data.tolist())
            for t in tensors
        ],
        "modules": [
            (id(m), type(m), m.training, list(vars(m)), list(m._forward_hooks), list(m._forward_pre_hooks))
            for m in model.modules()
        ],
    }


def of_behaviour(model, x):
    """For models whose tensors are packed, wrapped or not yet made: the checkpoint, and the results."""
    lazy = any(map(torch.nn.parameter.is_lazy, model.parameters()))
    outputs = None
    if not lazy:
        file = io.BytesIO()
        torch.save(model.state_dict(), file)
        with torch.no_grad(), torch.random.fork_rng():
            torch.manual_seed(0)
            outputs = file.getvalue(), None if model.training else model(x).tolist()
    return {
        "outputs": outputs,
        "tensors": [(id(t), type(t), t.requires_grad) for t in (*model.parameters(), *model.buffers())],
        "modules": [(id(m), type(m), m.training, list(vars(m))) for m in model.modules()],
    }


def of_process():
    return {
        "global": (
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2:],
            random.getstate(),
        ),
        "process": (
            torch.get_default_dtype(),
            torch.is_grad_enabled(),
            torch._C._len_torch_function_stack(),
            torch._C._len_torch_dispatch_stack(),
            list(warnings.filters),
            np.geterr(),
            signal.getsignal(signal.SIGINT),
            sys.gettrace(),
            (time.time, os.urandom, np.random.seed, random.seed, torch.manual_seed, tempfile.tempdir),
        ),
    }
