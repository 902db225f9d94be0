"""A user loaded synthetic training patches with two workers and noticed that the batches came in identical
pairs. The noise transform owns a NumPy RandomState, and each worker starts from a copy of it. PyTorch re-
seeds the global generators in each worker but knows nothing of this one; runs do repeat under one seed.
"""

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

JOB = "reproducible"
WHERE = ["Degrade"]


class Degrade:
    def __init__(self):
        self.state = np.random.RandomState(0)

    def __call__(self, patch):
        level = self.state.uniform(0.05, 0.3)
        return patch + level * torch.from_numpy(self.state.standard_normal(patch.shape)).float()


class Normalise:
    def __call__(self, patch):
        return (patch - 0.5) / 0.25


class Pipeline:
    def __init__(self):
        self.steps = [Degrade(), Normalise()]

    def set_seed(self, n):
        for step in self.steps:
            if hasattr(step, "state"):
                step.state.seed(n % 2**32)

    def __call__(self, patch):
        for step in self.steps:
            patch = step(patch)
        return patch


class Patches(Dataset):
    """Degraded views of one scan, as in single-image denoising."""

    def __init__(self):
        self.scan, self.pipeline = torch.rand(1, 10, 10), Pipeline()

    def __len__(self):
        return 16

    def __getitem__(self, i):
        return self.pipeline(self.scan)


def start_worker(_):
    info = get_worker_info()
    info.dataset.pipeline.set_seed(info.seed)


def build(faulty: bool) -> dict:
    torch.manual_seed(0)
    data = Patches()

    def seed(n):
        torch.manual_seed(n)
        np.random.seed(n)
        data.pipeline.set_seed(n)

    def fn():
        loader = DataLoader(
            data,
            batch_size=4,
            num_workers=2,
            multiprocessing_context="fork",
            worker_init_fn=None if faulty else start_worker,
        )
        return [batch.clone() for batch in loader]

    return {"fn": fn, "seed": seed}


def witness(faulty: bool) -> bool:
    """Two draws of one run that should be independent are identical."""
    case = build(faulty)
    case["seed"](1)
    draws = case["fn"]()
    return any(torch.equal(x, y) for i, x in enumerate(draws) for y in draws[:i])
