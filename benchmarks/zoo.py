"""The models that the benchmarks use: architectures built small with random weights, and pretrained ones."""

import copy
import inspect
import warnings

import torch
import transformers

from stillsame.targets.inputs.choose import choose_inputs
from stillsame.targets.load import load_target
from stillsame.targets.spec import parse_target
from stillsame.targets.target import Trust

PRETRAINED = [
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "google-t5/t5-small",
    "microsoft/resnet-50",
    "facebook/dinov2-small",
    "openai/whisper-tiny",
    "facebook/wav2vec2-base-960h",
]
FAMILIES = {
    "AutoModelForCausalLM": """
        gpt2 gpt_neo gpt_neox gptj opt bloom llama mistral qwen2 qwen3 gemma gemma2 phi phi3 falcon olmo olmo2
        stablelm starcoder2 gpt_bigcode cohere granite biogpt xglm persimmon nemotron glm smollm3 helium ctrl
        mixtral qwen2_moe qwen3_moe olmoe granitemoe phimoe mamba falcon_mamba rwkv""",
    "AutoModelForMaskedLM": """
        bert roberta distilbert albert electra deberta deberta-v2 mpnet camembert xlm-roberta roformer ernie
        megatron-bert convbert mobilebert rembert data2vec-text modernbert esm fnet layoutlm""",
    "AutoModelForSeq2SeqLM": "t5 mt5 umt5 bart mbart pegasus marian blenderbot-small m2m_100 plbart mvp",
    "AutoModelForImageClassification": """
        vit ijepa beit dinov2 resnet regnet convnext convnextv2 poolformer mobilenet_v1 mobilenet_v2 swin""",
    "AutoModel": "wav2vec2 hubert wavlm data2vec-audio unispeech",
}
ARCHITECTURES = {name: head for head, names in FAMILIES.items() for name in names.split()}
SMALL = {
    99: "vocab_size decoder_vocab_size",
    32: """hidden_size d_model n_embd dim embedding_size word_embed_proj_dim input_embedding_size
        output_embedding_size attention_hidden_size pooler_hidden_size image_size intra_bottleneck_size
        true_hidden_size""",
    48: """intermediate_size d_ff dff ffn_dim hidden_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size
        moe_intermediate_size shared_expert_intermediate_size""",
    2: """num_hidden_layers num_layers num_decoder_layers encoder_layers decoder_layers num_attention_heads
        num_key_value_heads num_heads encoder_attention_heads decoder_attention_heads num_experts_per_tok
        num_conv_pos_embedding_groups""",
    4: "num_local_experts num_experts",
    8: "rotary_dim",
    16: "head_dim d_kv",
    64: "max_position_embeddings",
    0: "pad_token_id",
    1: "bos_token_id decoder_start_token_id",
    3: "eos_token_id forced_eos_token_id",
}
STAGES = {"hidden_sizes": [8, 16, 16, 32], "depths": [1, 1, 1, 1]}
PARTICULAR = {
    **dict.fromkeys(["resnet", "poolformer"], STAGES),
    **{name: {**STAGES, "num_stages": 4} for name in ("convnext", "convnextv2")},
    **{name: {"conv_dim": [8] * 7} for name in FAMILIES["AutoModel"].split()},
    "regnet": {**STAGES, "groups_width": 8},
    "nemotron": {"num_key_value_heads": 2},
    "qwen3_moe": {"num_local_experts": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "swin": {"embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
    "esm": {"vocab_size": 99, "pad_token_id": 0, "mask_token_id": 4},
    **{
        name: {"depth_multiplier": 0.25, "initializer_range": 0.3}
        for name in ("mobilenet_v1", "mobilenet_v2")
    },
}


def small_config(name):
    kind = transformers.CONFIG_MAPPING[name]
    defaults, fields = kind(), inspect.signature(kind).parameters
    settings = {}
    for size, keys in SMALL.items():
        for key in keys.split():
            field = kind.attribute_map.get(key, key)
            if field in fields and isinstance(getattr(defaults, field, None), int):
                settings[field] = size
    return kind(**{**settings, **PARTICULAR.get(name, {})})


def build(name, attention=None):
    torch.manual_seed(0)
    head = getattr(transformers, ARCHITECTURES[name])
    return head.from_config(copy.deepcopy(small_config(name)), attn_implementation=attention).eval()


def inputs_for(model):
    torch.manual_seed(1)
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(2, 3, 32, 32)}
    if model.main_input_name == "input_values":
        return {"input_values": torch.randn(2, 4000)}
    mask = (torch.arange(12) < torch.tensor([[12], [9], [5]])).long()
    inputs = {"input_ids": torch.randint(5, 99, (3, 12)) * mask, "attention_mask": mask}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.randint(5, 99, (3, 7))
    return inputs


def example(name, attention=None):
    """A model with its inputs. A pretrained one gets those that the command would make."""
    if name in ARCHITECTURES:
        return (model := build(name, attention)), inputs_for(model)
    setting = f",attn_implementation={attention}" if attention else ""
    target = load_target(parse_target(f"hf:{name}{setting}"), Trust())
    return target.model, choose_inputs([target], None, Trust()).first


def cast(inputs, dtype):
    return {name: value.to(dtype) if value.is_floating_point() else value for name, value in inputs.items()}


def quietly():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()


def print_table(head, rows):
    print(f"\n| {' | '.join(head)} |\n{'|---' * len(head)}|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
