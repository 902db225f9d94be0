"""A user's own architecture on top of transformers."""

import tempfile

import torch
import transformers


class WaveConfig(transformers.PretrainedConfig):
    model_type = "wave"


class WaveModel(transformers.PreTrainedModel):
    config_class = WaveConfig

    def __init__(self, config):
        super().__init__(config)
        self.first, self.last = torch.nn.Linear(8, 16), torch.nn.Linear(16, 4)
        self.register_buffer("frequencies", torch.linspace(1, 40, 16), persistent=False)
        self.post_init()

    def forward(self, x):
        return self.last(torch.sin(self.first(x) * self.frequencies))


def new():
    return WaveModel(WaveConfig()).eval(), torch.randn(4, 8)


def reloaded():
    model, inputs = new()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return WaveModel.from_pretrained(folder), inputs
