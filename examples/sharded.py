"""Checks a tensor-parallel model on two ranks: torchrun --nproc-per-node 2 examples/sharded.py"""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import stillsame


def main():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8, bias=False)).eval()
    batch = torch.randn(4, 8)

    def parallel(output):
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel(output_layouts=output)}
        return parallelize_module(copy.deepcopy(reference), mesh, plan)

    # Every rank makes the same calls, and gets the same reports.
    stillsame.compare(reference, parallel(Replicate()), batch, gradients=True).assert_same()

    report = stillsame.compare(reference, parallel(Partial()), batch)  # this leaves the all-reduce out
    finding = report.findings[0]
    assert (finding.kind, finding.where, finding.confirmed) == ("missing-reduction", "2", True)
    if dist.get_rank() == 0:
        print(report)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()
