"""Tiny saved models with working tokenizers and processors, and copies of them with one file edited."""

import json
import shutil

import tokenizers
import torch
import transformers

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<image>"]
_CORPUS = [
    "The quick brown fox jumps over the lazy dog. Hello, world! What is the capital of France?",
    "zygomorphic zygomorphic    lighthouse keeper user assistant system",
    " ".join(map(str, range(100, 160))),
]
_TEXT = {"Sequence": {"id": "A", "type_id": 0}}
ADDS_BOS = {
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "<|im_start|>", "type_id": 0}}, _TEXT],
    "pair": [_TEXT, {"Sequence": {"id": "B", "type_id": 1}}],
    "special_tokens": {"<|im_start|>": {"id": "<|im_start|>", "ids": [1], "tokens": ["<|im_start|>"]}},
}


def tokenizer():
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=480,
        special_tokens=SPECIAL,
        initial_alphabet=core.pre_tokenizer.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(_CORPUS, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=TEMPLATE,
    )


def _text_config(kind="llama", **settings):
    ids = {"vocab_size": 512, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    return transformers.AutoConfig.for_model(kind, num_key_value_heads=2, **SIZES, **ids, **settings)


def language_model(folder, kind="llama", **settings):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(_text_config(kind, **settings)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def embedding_model(folder):
    torch.manual_seed(0)
    transformers.BertModel(transformers.BertConfig(vocab_size=512, **SIZES)).save_pretrained(folder)
    words = tokenizer()
    words.chat_template = None
    words.save_pretrained(folder)
    (folder / "1_Pooling").mkdir()
    steps = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    files = {
        "modules.json": [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{step}"}
            for n, (path, step) in enumerate(steps.items())
        ],
        "sentence_bert_config.json": {"max_seq_length": 48, "do_lower_case": False},
        "config_sentence_transformers.json": {"prompts": {"query": "query: "}},
        "1_Pooling/config.json": {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def image_model(folder):
    torch.manual_seed(0)
    config = transformers.ViTConfig(
        **SIZES, image_size=32, patch_size=8, id2label={0: "cat", 1: "dog", 2: "eel"}
    )
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    settings = {
        "image_processor_type": "ViTImageProcessor",
        "size": {"height": 32, "width": 32},
        "resample": 2,
        "image_mean": [0.485, 0.456, 0.406],
        "image_std": [0.229, 0.224, 0.225],
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def speech_model(folder):
    torch.manual_seed(0)
    sizes = {
        "conv_dim": (8, 8),
        "conv_stride": (20, 20),
        "conv_kernel": (20, 20),
        "num_conv_pos_embeddings": 4,
    }
    config = transformers.Wav2Vec2Config(**SIZES, **sizes, num_conv_pos_embedding_groups=2)
    transformers.Wav2Vec2ForSequenceClassification(config).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return folder


def vision_language_model(folder):
    torch.manual_seed(0)
    vision = transformers.CLIPVisionConfig(**SIZES, image_size=16, patch_size=8)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=_text_config(), image_token_index=3, vision_feature_layer=-1
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    parts = "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}"
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16),
        tokenizer(),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=TEMPLATE.replace("{{ m.content }}", parts),
    ).save_pretrained(folder)
    return folder


def edited(folder, destination, files=None):
    """A copy. By file: new text, settings to merge in, a function to edit its JSON, or None to delete it."""
    copy = shutil.copytree(folder, destination)
    for name, change in (files or {}).items():
        if change is None:
            (copy / name).unlink()
        elif isinstance(change, str):
            (copy / name).write_text(change)
        else:
            content = json.loads((copy / name).read_text())
            if isinstance(change, dict):
                content.update(change)
            else:
                change(content)
            (copy / name).write_text(json.dumps(content))
    return copy


def places(report):
    return [(finding.where, finding.confirmed) for finding in report.findings]


def statuses(report):
    return {check.name: check.status for check in report.checks}
