"""Tokenizers and processors that read the same files differently after an upgrade."""

import json
from dataclasses import replace
from pathlib import Path

from real_bugs.case import require
from real_bugs.cases.networks import ISSUES, PULLS, Upgrade
from real_bugs.plain import DECODER, PROMPTS, SMALL, byte_level_tokenizer, gap, random_model
from real_bugs.releases import INSTALLED, inside


def _answers(save=None):
    """The prompts' ids, and under the name of each of some settings, an answer that depends on it."""
    import transformers

    if save:
        save()
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    return tokenizer(PROMPTS).input_ids, {
        "padding_side": tokenizer(["a", PROMPTS[0]], padding=True).attention_mask[0][0],
        "normalizer": tokenizer.tokenize("\ufffd"),
        "added_tokens": tokenizer.tokenize("a [UNK]"),
    }


class TokenizerUpgrade(Upgrade):
    before, after, fixed = "tf4576", "tf500", INSTALLED
    place = r"^tokenizer"
    unrelated = ()
    """What the release with the fix changes besides. Plain code shows each, and the twin accepts it."""

    @property
    def twin(self):
        accepted = "".join(f" --accept tokenizer:tokenizer.{name}" for name in self.unrelated)
        return replace(super().twin, line=self.bug.line + accepted)

    def prove(self):
        right, old = inside(self.before, _answers, self.save)
        (bad, _), (fixed, new) = (inside(releases, _answers) for releases in self.others())
        require(all(old[name] != new[name] for name in self.unrelated), "an accepted change does not show")
        changed = sum(a != b for a, b in zip(right, bad, strict=True))
        return require(changed and fixed == right, f"{changed} of {len(PROMPTS)} prompts get other ids")


class GranitePreTokenizerReplaced(TokenizerUpgrade):
    """A tokenizer of class GPT2Tokenizer gets GPT-2's rule for splitting, not that of its tokenizer.json."""

    report = f"{ISSUES}/45812"
    cause = (r"pre.?tokeni[sz]er",)

    def save(self):
        import transformers

        core = byte_level_tokenizer(["<|endoftext|>"])
        transformers.GPT2TokenizerFast(tokenizer_object=core, pad_token="<|endoftext|>").save_pretrained(
            "model"
        )
        random_model("GraniteForCausalLM", DECODER | {"vocab_size": 1400}).save_pretrained("model")


class DeepseekSpacesDropped(TokenizerUpgrade):
    """A byte-level tokenizer of class LlamaTokenizer gets SentencePiece's splitting, and loses spaces."""

    report = f"{ISSUES}/45488"
    after, unrelated = "tf530", ("padding_side",)
    cause = (r"pre.?tokeni[sz]er|metaspace",)

    def save(self):
        import transformers

        core = byte_level_tokenizer(["<s>", "</s>"])
        tokenizer = transformers.LlamaTokenizerFast(tokenizer_object=core, pad_token="</s>", unk_token=None)
        tokenizer.save_pretrained("model")
        experts = {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
        ranks = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
        sizes = {
            "vocab_size": 1400,
            "v_head_dim": 16,
            "moe_intermediate_size": 16,
            "first_k_dense_replace": 1,
        }
        settings = DECODER | experts | ranks | sizes | {"max_position_embeddings": 256}
        random_model("DeepseekV3ForCausalLM", settings).save_pretrained("model")


class DebertaSpecialTokensLost(TokenizerUpgrade):
    """A DeBERTa folder with spm.model and no tokenizer.json gets no [CLS] or [SEP]."""

    report = f"{ISSUES}/44568"
    before, after, fixed = "tf4576 sentencepiece", "tf500 sentencepiece", "sentencepiece"
    unrelated = ("normalizer", "added_tokens")
    cause = (r"post.?processor|special tokens|add_(bos|eos)",)

    def save(self):
        import sentencepiece

        random_model("DebertaV2Model", SMALL).save_pretrained("model")
        special = {"pad": "[PAD]", "bos": "[CLS]", "eos": "[SEP]", "unk": "[UNK]"}
        with Path("model/spm.model").open("wb") as file:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(PROMPTS * 5),
                model_writer=file,
                vocab_size=100,
                hard_vocab_limit=False,
                **{f"{role}_id": number for number, role in enumerate(special)},
                **{f"{role}_piece": piece for role, piece in special.items()},
            )
        Path("model/tokenizer_config.json").write_text(
            json.dumps({"do_lower_case": False, "vocab_type": "spm"})
        )


def _pixels(save=False):
    import numpy as np
    import transformers
    from PIL import Image

    if save:
        sizes = {"image_size": 64, "hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2}
        random_model("ConvNextForImageClassification", sizes).save_pretrained("model")
        settings = {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 64}}
        Path("model/preprocessor_config.json").write_text(json.dumps(settings))
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 120, 3), dtype=np.uint8))
    processor = transformers.AutoImageProcessor.from_pretrained("model")
    return processor(picture, return_tensors="np").pixel_values


class ConvNextResizeFilterChanged(Upgrade):
    """The default filter went from bilinear to bicubic, which changes a processor whose file names none."""

    report = f"{PULLS}/42934"
    before, after = "tf4576", "tf500"
    place, cause = r"^(preprocessing|image.?processor)", (r"resample|interpolation|bicubic",)

    def prove(self):
        size = gap(inside(self.before, _pixels, save=True), inside(self.after, _pixels))
        return require(size > 1e-2, f"pixels off by {size:.2g}")
