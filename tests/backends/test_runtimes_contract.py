"""OpenVINO, LiteRT and ExecuTorch files, and the live objects of those and of ONNX Runtime."""

import functools

import pytest
import torch
from backends import contract
from backends.test_torch_contract import torch_net
from exported.exporting import to_executorch, to_litert, to_onnx, to_openvino

from stillsame.backends.registry import open_file, runner_for


@functools.cache
def converted(convert, suffix, folder, seed):
    path = folder / f"contract-{seed}{suffix}"
    return convert(torch_net(seed, contract.EPSILON), (torch.tensor(contract.X),), path)


class Converted(contract.Contract):
    exported = True
    promised = contract.BindsInputs, contract.DescribesEnvironment

    @pytest.fixture(autouse=True, scope="class")
    @classmethod
    def _runners(cls, tmp_path_factory):
        """One child process serves all the tests of a class."""
        cls.folder, cls.runners = tmp_path_factory.getbasetemp(), {}
        yield
        for runner in cls.runners.values():
            runner.close()

    def runner(self, *, seed=0):
        if seed not in self.runners:
            self.runners[seed] = self.opened(converted(*self.format, self.folder, seed))
        return self.runners[seed]

    def opened(self, path):
        return runner_for(path, "model")


class TestOnnxSession(Converted):
    format = to_onnx, ".onnx"

    def opened(self, path):
        return runner_for(pytest.importorskip("onnxruntime").InferenceSession(path), "model")


class TestOpenVino(Converted):
    format = functools.partial(to_openvino, float16=False), ".xml"
    promised = *Converted.promised, contract.ShowsOperators

    def opened(self, path):
        return open_file(path, arguments={"execution_mode": "ACCURACY"}).runner


class TestOpenVinoCompiled(Converted):
    format = TestOpenVino.format

    def opened(self, path):
        core = pytest.importorskip("openvino").Core()
        model = core.read_model(path)
        model.reshape([-1, 4])  # with the width left open, OpenVINO takes any
        return runner_for(core.compile_model(model, "CPU", {"EXECUTION_MODE_HINT": "ACCURACY"}), "model")


@pytest.mark.edge
class TestLiteRt(Converted):
    format = to_litert, ".tflite"
    promised = TestOpenVino.promised


@pytest.mark.edge
class TestLiteRtInterpreter(Converted):
    format = TestLiteRt.format

    def opened(self, path):
        return runner_for(pytest.importorskip("ai_edge_litert.interpreter").Interpreter(path), "model")


@pytest.mark.edge
class TestLiteRtCompiled(Converted):
    format = TestLiteRt.format

    def opened(self, path):
        module = pytest.importorskip("ai_edge_litert.compiled_model")
        return runner_for(module.CompiledModel.from_file(str(path)), "model")


@pytest.mark.edge
class TestExecuTorch(Converted):
    format = to_executorch, ".pte"


@pytest.mark.edge
class TestExecuTorchProgram(Converted):
    format = TestExecuTorch.format

    def opened(self, path):
        return runner_for(pytest.importorskip("executorch.runtime").Runtime.get().load_program(path), "model")
