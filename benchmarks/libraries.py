"""Small models from libraries other than transformers, with random weights, their inputs by name."""

import copy
import inspect
from functools import partial

import torch
from torch import nn
from zoo import example

TIMM = """
    test_resnet test_byobnet test_efficientnet test_efficientnet_gn test_efficientnet_evos test_nfnet
    test_convnext test_mambaout test_vit mobilenetv3_small_050 ghostnet_050 repghostnet_050"""
BLOCKS = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
CODER = {
    **BLOCKS,
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
}
HEADS = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2, "in_channels": 3}
DIFFUSERS = {
    "UNet2DModel": {
        **BLOCKS,
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    },
    "UNet2DConditionModel": {
        **BLOCKS,
        "in_channels": 3,
        "cross_attention_dim": 8,
        "attention_head_dim": 2,
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    },
    "AutoencoderKL": CODER,
    "VQModel": CODER,
    "AutoencoderTiny": {"encoder_block_out_channels": (8,) * 4, "decoder_block_out_channels": (8,) * 4},
    "DiTTransformer2DModel": {**HEADS, "sample_size": 16, "num_embeds_ada_norm": 10},
}
CHANNELS = {"in_channels": 1, "out_channels": 2}
MONAI = {
    "UNet": {**CHANNELS, "spatial_dims": 3, "channels": (4, 8, 8), "strides": (2, 2), "num_res_units": 1},
    "BasicUNet": {**CHANNELS, "spatial_dims": 2, "features": (4, 4, 8, 8, 16, 4)},
    "SegResNet": {**CHANNELS, "spatial_dims": 2, "blocks_down": (1, 1), "blocks_up": (1,)},
    "AttentionUnet": {**CHANNELS, "spatial_dims": 2, "channels": (4, 8, 8), "strides": (2, 2)},
    "AutoEncoder": {**CHANNELS, "spatial_dims": 3, "channels": (4, 8), "strides": (2, 2)},
    "DynUNet": {
        **CHANNELS,
        "spatial_dims": 2,
        "kernel_size": (3, 3, 3),
        "strides": (1, 2, 2),
        "upsample_kernel_size": (2, 2),
        "filters": (4, 8, 8),
    },
}
GEOMETRIC = {
    "GCN": {},
    "GraphSAGE": {"jk": "lstm"},
    "GIN": {"norm": "batch_norm"},
    "GAT": {"heads": 2, "v2": True},
    "EdgeCNN": {},
    "PNA": {"aggregators": ["mean", "max"], "scalers": ["amplification"], "deg": torch.tensor([1, 4, 5, 2])},
}
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
PEFT = {
    "lora": ("LoraConfig", {**ATTENTION, "init_lora_weights": False}),
    "dora": ("LoraConfig", {**ATTENTION, "init_lora_weights": False, "use_dora": True}),
    "ia3": ("IA3Config", {**ATTENTION, "feedforward_modules": [], "init_ia3_weights": False}),
    "loha": ("LoHaConfig", {**ATTENTION, "init_weights": False}),
    "lokr": ("LoKrConfig", {**ATTENTION, "init_weights": False}),
    "prompt": ("PromptTuningConfig", {"num_virtual_tokens": 3}),
}


def from_timm(name):
    import timm

    model = timm.create_model(name, num_classes=10)
    side = model.default_cfg["input_size"][-1] if model.default_cfg["fixed_input_size"] else 64
    return model, {"x": torch.randn(2, 3, side, side)}


def from_diffusers(name):
    import diffusers

    model = getattr(diffusers, name)(**DIFFUSERS[name])
    first, *others = inspect.signature(model.forward).parameters
    offered = {"timestep": torch.tensor([3, 7])}
    if "cross_attention_dim" in DIFFUSERS[name]:
        offered["encoder_hidden_states"] = torch.randn(2, 5, 8)
    if "num_embeds_ada_norm" in DIFFUSERS[name]:
        offered["class_labels"] = torch.tensor([1, 4])
    return model, {first: torch.randn(2, 3, 16, 16), **{k: v for k, v in offered.items() if k in others}}


def from_monai(name):
    from monai.networks import nets

    model = getattr(nets, name)(**MONAI[name])
    (argument,) = inspect.signature(model.forward).parameters
    return model, {argument: torch.randn(2, 1, *((32, 32), (8, 8, 8))[MONAI[name]["spatial_dims"] - 2])}


def from_geometric(name):
    from torch_geometric.nn import models

    model = getattr(models, name)(6, 8, num_layers=2, out_channels=3, **GEOMETRIC[name])
    return model, {"x": torch.randn(12, 6), "edge_index": torch.randint(12, (2, 30))}


def from_peft(name):
    import peft

    (model, inputs), (config, settings) = example("llama"), PEFT[name]
    return peft.get_peft_model(model, getattr(peft, config)(task_type="CAUSAL_LM", **settings)), inputs


def dynamic_int8():
    model, inputs = example("bert")
    return torch.ao.quantization.quantize_dynamic(model, {nn.Linear}), inputs


def static_int8():
    from torch.ao import quantization

    x = torch.randn(4, 3, 12, 12)
    net = quantization.QuantWrapper(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3))).eval()
    net.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    observed = quantization.prepare(net)
    observed(x)
    return quantization.convert(observed), {"X": x}


def by_torchao(config):
    from torchao import quantization

    model, inputs = example("llama")
    quantization.quantize_(model, getattr(quantization, config)())
    return model, inputs


def by_bitsandbytes():
    import bitsandbytes

    linear = partial(bitsandbytes.nn.Linear4bit, 64, 64, quant_type="nf4")
    return nn.Sequential(linear(), nn.GELU(), linear()).to("cpu"), {"input": torch.randn(8, 64)}


BUILDERS = {
    **{f"timm:{name}": partial(from_timm, name) for name in TIMM.split()},
    **{f"diffusers:{name}": partial(from_diffusers, name) for name in DIFFUSERS},
    **{f"MONAI:{name}": partial(from_monai, name) for name in MONAI},
    **{f"torch_geometric:{name}": partial(from_geometric, name) for name in GEOMETRIC},
    **{f"PEFT:{name}": partial(from_peft, name) for name in PEFT},
    "quantised:dynamic": dynamic_int8,
    "quantised:static": static_int8,
    "quantised:torchao-weights": partial(by_torchao, "Int8WeightOnlyConfig"),
    "quantised:torchao-dynamic": partial(by_torchao, "Int8DynamicActivationInt8WeightConfig"),
    "quantised:bitsandbytes": by_bitsandbytes,
}


def build(name):
    torch.manual_seed(0)
    model, inputs = BUILDERS[name]()
    return model.eval(), inputs


def rewritten(model):
    """The same function by other arithmetic: adapters merged, or convolutions channels-last. Else None."""
    if hasattr(model, "merge_and_unload"):
        return copy.deepcopy(model).merge_and_unload()
    if any(isinstance(layer, nn.Conv2d) for layer in model.modules()):
        return copy.deepcopy(model).to(memory_format=torch.channels_last)
    return None
