"""Small models with adapters, before and after the steps that their users took."""

import tempfile
from collections import OrderedDict

import peft
import torch
from real_bugs.plain import DECODER, SMALL, random_model
from torch import nn


def _tokens():
    return {"input_ids": torch.arange(4, 28).view(2, 12)}


def _adapted(base, inputs, **settings):
    return _as_if_trained(peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=16, **settings)), inputs)


def _as_if_trained(model, inputs):
    """A new adapter changes nothing."""
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += 0.02 * torch.randn_like(weight)
    return model.eval(), inputs


def _qwen(tied=False, **settings):
    base = random_model("Qwen2ForCausalLM", DECODER | {"tie_word_embeddings": tied})
    return _adapted(base, _tokens(), **{"target_modules": ["q_proj", "v_proj"], **settings})


def _convolutions():
    torch.manual_seed(0)
    layers = OrderedDict(
        stem=nn.Conv2d(3, 8, 1),
        smooth=nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"),
        norm=nn.BatchNorm2d(8),
        act=nn.ReLU(),
        out=nn.Conv2d(8, 3, 1),
    )
    return nn.Sequential(layers).eval(), torch.randn(2, 3, 12, 12)


def gemma():
    return random_model(
        "Gemma3ForCausalLM", DECODER | {"head_dim": 16, "tie_word_embeddings": False}
    ), _tokens()


def with_bias():
    return _qwen(lora_bias=True)


def on_head():
    return _qwen(tied=True, target_modules=["lm_head"])


def with_own_head():
    return _qwen(tied=True, modules_to_save=["lm_head"])


def rank_stabilised():
    return _qwen(use_rslora=True)


def on_convolution():
    return _adapted(*_convolutions(), target_modules=["smooth"])


def on_embedding():
    return _adapted(*gemma(), target_modules=["embed_tokens"])


def on_opt():
    base = random_model("OPTForCausalLM", SMALL | {"word_embed_proj_dim": 32, "ffn_dim": 64})
    return _adapted(base, _tokens(), target_modules=["fc2"])


def with_two_doras():
    model, inputs = _qwen(use_dora=True)
    model.add_adapter("second", model.peft_config["default"])
    model.base_model.set_adapter(["default", "second"])
    return _as_if_trained(model, inputs)


def dora_on_gpt2():
    base = random_model("GPT2LMHeadModel", {"vocab_size": 128, "n_embd": 32, "n_layer": 2, "n_head": 2})
    return _adapted(base, _tokens(), target_modules=["attn.c_proj"], use_dora=True, fan_in_fan_out=True)


def ia3_on_convolution():
    base, inputs = _convolutions()
    config = peft.IA3Config(target_modules=["stem"], feedforward_modules=[])
    return _as_if_trained(peft.get_peft_model(base, config), inputs)


def merged(of):
    model, inputs = globals()[of]()
    return model.merge_and_unload(), inputs


def unmerged(of):
    model, inputs = globals()[of]()
    model.merge_adapter()
    model.unmerge_adapter()
    return model, inputs


def merged_and_reloaded(of):
    model, inputs = merged(of)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return type(model).from_pretrained(folder), inputs


def with_trainable_tokens():
    model, inputs = gemma()
    config = peft.TrainableTokensConfig(token_indices=[5, 6], target_modules=["embed_tokens"])
    return peft.get_peft_model(model, config).eval(), inputs


def at_full_scale():
    model, inputs = rank_stabilised()
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.set_scale("default", 1.0)
    return model, inputs


def combined(of="rank_stabilised"):
    model, inputs = globals()[of]()
    model.add_weighted_adapter(["default"], [1.0], "mix", combination_type="linear")
    model.set_adapter("mix")
    return model.eval(), inputs


def trained():
    model, inputs = _adapted(*_convolutions(), target_modules=["stem"])
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), inputs).backward()
        optimizer.step()
    return model.eval(), inputs


def adapter_reloaded():
    model, inputs = trained()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return peft.PeftModel.from_pretrained(_convolutions()[0], folder).eval(), inputs
