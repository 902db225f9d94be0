"""Small models, and the real exporters."""

import warnings

import pytest
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, approximate="none", eps=1e-5):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(1)
            self.first = nn.Linear(8, 16)
            self.norm = nn.LayerNorm(16, eps=eps)
            self.act = nn.GELU(approximate)
            self.last = nn.Linear(16, 8)
        self.eval()

    def forward(self, x, scale):
        return self.last(self.act(self.norm(self.first(x)))) * scale


def block_inputs(rows=4):
    return torch.randn(rows, 8), torch.rand(rows, 8)


def to_onnx(model, args, path, *, dynamo=False, **options):
    pytest.importorskip("onnxruntime")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, args, str(path), dynamo=dynamo, verbose=False, **options)
    return path


def to_program(model, args, path, kwargs=None, **options):
    with path.open("wb") as file:
        torch.export.save(torch.export.export(model, args, kwargs, **options), file)
    return path


def to_script(model, args, path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.trace(model, args).save(str(path))
    return path


def write_graph(path, nodes, inputs, outputs, weights=None, domains=()):
    """`inputs` and `outputs` map a name to an ONNX dtype and a shape."""
    onnx = pytest.importorskip("onnx")
    helper, numpy_helper = onnx.helper, onnx.numpy_helper
    declared = [
        [helper.make_tensor_value_info(n, *form) for n, form in part.items()] for part in (inputs, outputs)
    ]
    stored = [numpy_helper.from_array(array, name) for name, array in (weights or {}).items()]
    opsets = [helper.make_opsetid("", 18), *(helper.make_opsetid(domain, 1) for domain in domains)]
    graph = helper.make_graph(nodes, "graph", *declared, stored)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return path


def to_openvino(model, args, path, *, float16=True, kwargs=None):
    openvino = pytest.importorskip("openvino")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        converted = openvino.convert_model(model, example_input=kwargs or args)
    openvino.save_model(converted, path, compress_to_fp16=float16)
    return path


def to_litert(model, args, path, *, kwargs=None):
    pytest.importorskip("litert_torch").convert(model, args, sample_kwargs=kwargs).export(str(path))
    return path


def to_executorch(model, args, path, *, kwargs=None):
    exir = pytest.importorskip("executorch.exir")
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    program = torch.export.export(model, args, kwargs)
    lowered = exir.to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    path.write_bytes(lowered.to_executorch().buffer)
    return path
