import functools

import pytest
import torch
from backends import contract
from backends.test_torch_contract import torch_net
from exported.exporting import to_onnx

from stillsame.backends.registry import runner_for


@functools.cache
def exported_net(folder, seed, epsilon):
    return to_onnx(torch_net(seed, epsilon), (torch.tensor(contract.X),), folder / f"{seed}-{epsilon}.onnx")


class TestOnnx(contract.Contract):
    exported = True
    promised = contract.InFloat64, contract.ShowsOperators, contract.BindsInputs

    @pytest.fixture(autouse=True)
    def _folder(self, tmp_path_factory):
        self.folder = tmp_path_factory.getbasetemp()

    def runner(self, *, seed=0, epsilon=contract.EPSILON):
        return runner_for(exported_net(self.folder, seed, epsilon), "model")
