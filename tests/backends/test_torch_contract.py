import torch
from backends import contract
from torch import nn

from stillsame.backends.registry import runner_for
from stillsame.core.runner import Inputs


class Net(nn.Module):
    def __init__(self, epsilon):
        super().__init__()
        self.fc1, self.norm = nn.Linear(4, 6), nn.LayerNorm(6, eps=epsilon)
        self.drop, self.fc2 = nn.Dropout(0.5), nn.Linear(6, 3)

    def forward(self, x):
        return self.fc2(self.drop(torch.tanh(self.norm(self.fc1(x)))))


def torch_net(seed=0, epsilon=contract.EPSILON):
    model = Net(epsilon).eval()
    for name, (weight, bias) in contract.weights(seed).items():
        model.get_submodule(name).load_state_dict(
            {"weight": torch.tensor(weight), "bias": torch.tensor(bias)}
        )
    return model


class TestTorch(contract.Contract):
    epsilon_name, promised = "eps", contract.GROUPS

    def runner(self, *, seed=0, epsilon=contract.EPSILON):
        return runner_for(torch_net(seed, epsilon), "model")

    def inputs(self, array):
        return Inputs((torch.from_numpy(array),))
