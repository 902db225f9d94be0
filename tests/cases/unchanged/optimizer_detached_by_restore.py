"""The user measured a cell's importance by zeroing it and restoring a backup; predictions were identical
afterwards, but that cell never learned again. The restore uses assign=True, which installs new
Parameter objects while the optimizer goes on holding the old ones.
"""

import copy

import torch
from torch import nn

JOB = "unchanged"
WHERE = ["tower.cells.1"]


class Cell(nn.Module):
    def __init__(self, width, dilation):
        super().__init__()
        self.conv = nn.Conv1d(width, width, 3, padding=dilation, dilation=dilation)
        self.norm = nn.GroupNorm(1, width)
        self.post = nn.Sequential(nn.GELU(), nn.Conv1d(width, width, 1))

    def forward(self, x):
        return x + self.post(self.norm(self.conv(x)))


class Tower(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.cells = nn.Sequential(*(Cell(width, d) for d in (1, 2, 4)))

    def forward(self, x):
        return self.cells(x)


class Net(nn.Module):
    def __init__(self, channels=6, width=12):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(channels, width, 5, padding=2), nn.GELU())
        self.tower = Tower(width)
        self.head = nn.Conv1d(width, 3, 1)

    def forward(self, signal):
        return self.head(self.tower(self.front(signal)))


def run(model, inputs):
    with torch.no_grad():
        return model(*inputs)


def step(model, optimizer, inputs):
    (model(*inputs) - 1).square().mean().backward()
    optimizer.step()
    model.zero_grad()


def build(faulty):
    torch.manual_seed(19)
    inputs = (torch.randn(4, 6, 20),)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for _ in range(3):
        step(model, optimizer, inputs)
    model.eval()

    def ablate():
        cell = model.tower.cells[1]
        backup = copy.deepcopy(cell.state_dict())
        with torch.no_grad():
            for p in cell.parameters():
                p.zero_()
        score = float(run(model, inputs).square().mean())
        cell.load_state_dict(backup, assign=faulty)
        return score

    return {"model": model, "inputs": inputs, "operation": ablate, "optimizer": optimizer}


def witness(faulty):
    case = build(faulty)
    case["operation"]()
    before = case["model"].tower.cells[1].conv.weight.detach().clone()
    step(case["model"], case["optimizer"], case["inputs"])
    return torch.equal(before, case["model"].tower.cells[1].conv.weight)
