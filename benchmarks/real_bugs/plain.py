"""Plain code, with no stillsame in it, that several cases run to make their files and show their bugs."""

from importlib import import_module

import numpy as np

SMALL = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
DECODER = {**SMALL, "num_key_value_heads": 2, "initializer_range": 0.2}


def gap(a, b):
    return float(np.abs(a - b).max())


def random_model(architecture, settings):
    import torch
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, architecture)
    return kind(kind.config_class(**settings)).eval()


def saved_outputs(architecture, length, settings=None, **loading):
    """What the folder `model` gives for so many tokens. With `settings`, a random one is saved first."""
    import torch
    import transformers

    if settings:
        random_model(architecture, settings).save_pretrained("model")
    model = getattr(transformers, architecture).from_pretrained("model", **loading)
    return first_output(model, {"input_ids": 4 + torch.arange(length)[None] * 7 % 120})


def first_output(model, inputs):
    import torch

    with torch.no_grad():
        result = model(**inputs) if isinstance(inputs, dict) else model(inputs)
    return (result if torch.is_tensor(result) else result[0]).float().numpy()


def built(target):
    """The model and inputs of a target such as `networks.py:recurrent`, with settings as in `,name=value`."""
    import torch

    file, _, call = target.partition(".py:")
    function, *settings = call.split(",")
    torch.manual_seed(0)
    return getattr(import_module(f"real_bugs.models.{file}"), function)(
        **dict(s.split("=") for s in settings)
    )


def gap_between(a, b):
    return gap(first_output(*built(a)), first_output(*built(b)))


def byte_level_tokenizer(special, *, as_gpt2=False):
    """It splits text as GPT-4's does, with numbers in groups of three digits, or else as GPT-2's."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    rule = Regex(r"[^\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+|\s+")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=as_gpt2)
    split = pre_tokenizers.Split(rule, "isolated")
    tokenizer.pre_tokenizer = as_bytes if as_gpt2 else pre_tokenizers.Sequence([split, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1400, special_tokens=special, initial_alphabet=as_bytes.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([*PROMPTS, *map(str, range(1000))], trainer)
    return tokenizer


PROMPTS = ["In 2023 the mill sold 650841 sacks.", "Ring 5551234 (after 1800).", "It costs 12345 crowns."]
