"""Writes GGUF files from transformers models, healthy or with one planted fault.

It lays a file out as llama.cpp's converter does, and shares no code with the reader that it tests.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each with the kind and the place of the finding that is due.
NAMED = {
    "rope-base": ("setting", "config.rope_theta"),
    "epsilon": ("norm-epsilon", "config.rms_norm_eps"),
    "qk-order": ("rotary-layout", "model.layers.0.self_attn.q_proj.weight"),
    "swapped": ("swapped-weights", "model.layers.0.mlp.up_proj.weight"),
    "pre-tokenizer": ("tokenizer", "tokenizer.pre"),
    "added-bos": ("tokenizer", "tokenizer.add_bos_token"),
    "template": ("chat-template", "chat-template.chat_template"),
}
FAULTS = tuple(NAMED)
SWAPPED = ("blk.0.ffn_up.weight", "blk.1.ffn_up.weight")

CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + "
    "'<|im_end|>\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
OTHER_TEMPLATE = (
    "{% for message in messages %}{{ '### ' + message['role'] + ':\n' + message['content'] + '\n\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '### assistant:\n' }}{% endif %}"
)

# By transformers' model type: the GGUF architecture, and what the tiny model needs besides its sizes.
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
MODELS = {
    "llama": ("llama", {}),
    "mistral": ("llama", {"sliding_window": None}),
    "mixtral": ("llama", {"num_local_experts": 4}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "granite": ("granite", {"logits_scaling": 2.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "qwen2_moe": ("qwen2moe", {**_EXPERTS, "shared_expert_intermediate_size": 512}),
    "qwen3_moe": ("qwen3moe", {**_EXPERTS, "norm_topk_prob": True}),
    "phi": ("phi2", {}),
    "phi3": ("phi3", {}),
    "olmo2": ("olmo2", {}),
    "stablelm": ("stablelm", {}),
    "starcoder2": ("starcoder2", {}),
    "nemotron": ("nemotron", {}),
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", {"query_pre_attn_scalar": 64}),
    "gemma3_text": ("gemma3", {"query_pre_attn_scalar": 64, "num_hidden_layers": 6, "sliding_window": 16}),
    "gpt2": ("gpt2", {}),
    "gpt_neox": ("gptneox", {"hidden_act": "gelu_new"}),
    "olmo": ("olmo", {}),  # which stillsame does not know
}
_PERMUTED = ("llama", "smollm3", "granite", "olmo")
_PLUS_ONE = ("gemma", "gemma2", "gemma3", "nemotron")
_QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_CORPUS = """The quick brown fox jumps over the lazy dog. It's 10 o'clock, and they've paid $1,234.56 in 2024!
She said: "We'll meet at the station on Monday, won't we?" The answer is 42 (or 1000000, at most).
def add(a, b):
    if a == b:
        return a + b  # twice
    return [x ** 2 for x in range(100)]\n\n
A language model reads a text and predicts the next word; a helpful assistant answers the user's question.
"""


def llama_program(name):
    """The path of one of llama.cpp's programs. The test is skipped without it, except in CI."""
    path = shutil.which(name)
    if path is None:
        stop = pytest.fail if os.environ.get("STILLSAME_NEEDS_LLAMA_CPP") else pytest.skip
        stop(f"needs {name} on the PATH: micromamba install -c conda-forge 'llama.cpp=*=cpu*'")
    return path


def smol_folder():
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors", "*.txt"]))


def smol_file(folder, kind, fault=None):
    """SmolLM2 as a GGUF file in `folder`, converted unless it is there already."""
    path = Path(folder) / f"smol-{kind}{f'-{fault}' if fault else ''}.gguf"
    return (
        path
        if path.exists()
        else write_gguf(smol_folder(), path.with_suffix(".part"), kind, fault).rename(path)
    )


def tiny_folder(folder, model_type="llama", **settings):
    """Saves a model of two layers with a tokenizer and a template. It is wide enough for K-quants."""
    tokenizer = _tiny_tokenizer(qwen=model_type.startswith("qwen"))
    sizes = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"max_position_embeddings": 1024, "vocab_size": len(tokenizer), "initializer_range": 0.08}
    default = transformers.AutoConfig.for_model(model_type)
    usual = {"intermediate_size": 512, "num_key_value_heads": 2, "head_dim": 64, "rms_norm_eps": 1e-5}
    sizes |= {name: value for name, value in usual.items() if hasattr(default, name)} | MODELS[model_type][1]
    if model_type != "gpt2" and "rope_parameters" not in settings:
        sizes["rope_theta"] = 100000.0
    if model_type == "qwen3":
        sizes["head_dim"] = 128
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(model_type, **(sizes | ids | settings))
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms and biases start out all alike
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def _tiny_tokenizer(*, qwen):
    pre = tokenizers.pre_tokenizers
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    first = pre.Split(tokenizers.Regex(_QWEN_SPLIT), "isolated") if qwen else pre.Digits(True)
    tokenizer.pre_tokenizer = pre.Sequence([first, pre.ByteLevel(add_prefix_space=False, use_regex=not qwen)])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=448, special_tokens=special, initial_alphabet=pre.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=special[0],
        bos_token=special[1],
        eos_token=special[2],
        chat_template=CHATML,
    )


def write_gguf(folder, path, kind="F16", fault=None, *, metadata=None, edit=None, types=None):
    """Converts the model saved in `folder`, and returns `path`.

    `kind`: F32, F16 or BF16; anything else, such as Q8_0 or Q4_K_M, is made from F16 by llama-quantize.
    `fault`: one of `FAULTS`, or several. `metadata` sets keys, with `{arch}` filled in; None removes one.
    `edit` may change the dict of float32 tensors, by their GGUF names, before they are written.
    `types` gives single tensors of a file of floats another type, such as Q4_0.
    """
    faults = {fault} if isinstance(fault, str) else set(fault or ())
    assert faults <= set(FAULTS), faults
    path = Path(path)
    if kind not in ("F32", "F16", "BF16"):
        program = llama_program("llama-quantize")
        plain = write_gguf(folder, path.with_suffix(".f16"), "F16", faults, metadata=metadata, edit=edit)
        subprocess.run([program, plain, path, kind, "1"], check=True, capture_output=True)
        plain.unlink()
        return path

    config = transformers.AutoConfig.from_pretrained(folder)
    name = MODELS[config.model_type][0]
    writer = gguf.GGUFWriter(path, name)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
    _add_settings(writer, config)
    _add_tokenizer(writer, Path(folder), config)
    for key, value in {**_faulty_metadata(faults), **(metadata or {})}.items():
        writer.kv_data[0].pop(key := key.format(arch=name), None)
        if value is not None:
            kind_of_value = gguf.GGUFValueType.UINT32 if type(value) is int else None
            writer.add_key_value(key, value, kind_of_value or gguf.GGUFValueType.get_type(value))

    tensors = _tensors(Path(folder), config, name, interleave=(name in _PERMUTED) != ("qk-order" in faults))
    if "swapped" in faults:
        first, second = (key if key in tensors else key.replace("up", "up_exps") for key in SWAPPED)
        tensors[first], tensors[second] = tensors[second], tensors[first]
    if edit is not None:
        edit(tensors)
    for key, values in tensors.items():
        plain = values.ndim == 1 or "ffn_gate_inp" in key or "position_embd" in key
        stored = gguf.GGMLQuantizationType[(types or {}).get(key, "F32" if plain else kind)]
        writer.add_tensor(key, gguf.quantize(np.ascontiguousarray(values), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _faulty_metadata(faults):
    keys = {
        "rope-base": ("{arch}.rope.freq_base", 10000.0),
        "epsilon": ("{arch}.attention.layer_norm_rms_epsilon", 1e-6),
        "pre-tokenizer": ("tokenizer.ggml.pre", "default"),
        "added-bos": ("tokenizer.ggml.add_bos_token", True),
        "template": ("tokenizer.chat_template", OTHER_TEMPLATE),
    }
    return dict(keys[fault] for fault in faults if fault in keys)


def _add_settings(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(head * rope.get("partial_rotary_factor", 1)))
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if config.model_type == "olmo":
        writer.add_layer_norm_eps(1e-5)
    if config.model_type.startswith("gemma") and hasattr(config, "sliding_window"):
        writer.add_sliding_window(config.sliding_window)
    optional = {
        "num_key_value_heads": writer.add_head_count_kv,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        **dict.fromkeys(["layer_norm_eps", "norm_epsilon", "norm_eps"], writer.add_layer_norm_eps),
        "num_experts": writer.add_expert_count,
        "num_experts_per_tok": writer.add_expert_used_count,
        "moe_intermediate_size": writer.add_expert_feed_forward_length,
        "shared_expert_intermediate_size": writer.add_expert_shared_feed_forward_length,
        "attn_logit_softcapping": writer.add_attn_logit_softcapping,
        "final_logit_softcapping": writer.add_final_logit_softcapping,
        "use_parallel_residual": writer.add_parallel_residual,
        "embedding_multiplier": writer.add_embedding_scale,
        "residual_multiplier": writer.add_residual_scale,
        "attention_multiplier": writer.add_attention_scale,
        "logits_scaling": writer.add_logit_scale,
    }
    for name, add in optional.items():
        if getattr(config, name, None) is not None:
            add(getattr(config, name))


def _llama3_factors(config):
    """How much slower each frequency of rope turns: not at all if fast, by the full factor if slow."""
    rope, width = config.rope_parameters, config.head_dim
    turns = rope["original_max_position_embeddings"] / (
        2 * np.pi * rope["rope_theta"] ** np.arange(0, 1, 2 / width)
    )
    fast = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return (1 / (fast + (1 - fast) / rope["factor"])).astype(np.float32)


def _add_tokenizer(writer, folder, config):
    saved = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    tokens = [f"[PAD{number}]" for number in range(config.vocab_size)]
    types = [gguf.TokenType.UNUSED] * len(tokens)
    for token, number in saved["model"]["vocab"].items():
        tokens[number], types[number] = token, gguf.TokenType.NORMAL
    for added in saved["added_tokens"]:
        tokens[added["id"]] = added["content"]
        types[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    steps = [step["type"] for step in saved["pre_tokenizer"].get("pretokenizers", ())]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm" if "Digits" in steps else "qwen2" if "Split" in steps else "gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    special = gguf.SpecialVocab(folder, load_merges=True)
    special.add_special_token.setdefault("bos", False)
    special.add_to_gguf(writer, quiet=True)


def _tensors(folder, config, architecture, *, interleave):
    (number,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    tensors, experts = {}, {}
    if getattr(config, "rope_parameters", {}).get("rope_type") == "llama3":
        tensors["rope_freqs.weight"] = _llama3_factors(config)
    for key, tensor in load_file(folder / "model.safetensors").items():
        values = tensor.float().numpy()
        if key.endswith(".attn.bias"):  # GPT-2's causal mask
            continue
        if ".experts." in key:
            before, _, after = key.partition(".experts.")
            number, _, rest = after.partition(".")
            if rest[0] == "w":  # gguf knows Mixtral's experts by Mistral's own names
                before = before.replace("model.layers", "layers").replace("block_sparse_moe", "feed_forward")
            experts.setdefault(f"{before}.experts.{rest}", {})[int(number)] = values
            continue
        name = names.get_name(key, try_suffixes=(".weight", ".bias"))
        if config.model_type == "gpt2" and name.startswith("blk.") and values.ndim == 2:
            values = values.T
        if architecture in _PLUS_ONE and name.endswith("norm.weight"):
            values = values + 1
        if architecture == "gptneox" and ".attn_qkv." in name:
            by_head = values.reshape(config.num_attention_heads, 3, -1, *values.shape[1:])
            values = np.concatenate([by_head[:, part] for part in range(3)]).reshape(values.shape)
        if interleave and (".attn_q." in name or ".attn_k." in name):
            heads = config.num_attention_heads if ".attn_q." in name else config.num_key_value_heads
            values = values.reshape(heads, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        tensors[name] = values
    for key, each in experts.items():
        tensors[names.get_name(key, try_suffixes=(".weight",))] = np.stack([each[n] for n in sorted(each)])
    return tensors
