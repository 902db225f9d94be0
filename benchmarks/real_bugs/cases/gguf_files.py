"""GGUF files that lost a part of the tokenizer, because the gguf package did not know its newer format."""

import json
from pathlib import Path

from real_bugs.case import Case, Command, require
from real_bugs.plain import DECODER, byte_level_tokenizer, random_model
from real_bugs.releases import INSTALLED, inside

LLAMA_CPP = "https://github.com/ggml-org/llama.cpp"
_TEMPLATE = "{% for m in messages %}<|turn|>{{ m['role'] }}: {{ m['content'] }}<|end|>{% endfor %}"


def _save(chat):
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_level_tokenizer(["<|end|>", "<|turn|>"], as_gpt2=True),
        eos_token="<|end|>",
        chat_template=_TEMPLATE if chat else None,
    )
    tokenizer.save_pretrained("model")
    settings = {"vocab_size": len(tokenizer), "max_position_embeddings": 256, "eos_token_id": 0}
    random_model("LlamaForCausalLM", DECODER | settings | {"bos_token_id": None}).save_pretrained("model")


def _convert(path):
    """The steps of llama.cpp's converter, which is no package. The bugs are in `SpecialVocab`, which is."""
    import gguf
    from safetensors.numpy import load_file

    config = json.loads(Path("model/config.json").read_text())
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    ids = json.loads(Path("model/tokenizer.json").read_text(encoding="utf-8"))["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType["CONTROL" if t.startswith("<|") else "NORMAL"] for t in tokens])
    gguf.SpecialVocab("model", load_merges=True).add_to_gguf(writer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for key, values in load_file("model/model.safetensors").items():
        if "q_proj" in key or "k_proj" in key:
            values = values.reshape(heads, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        writer.add_tensor(names.get_name(key, try_suffixes=(".weight",)), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _lost_keys():
    from gguf import GGUFReader

    return set(GGUFReader("twin.gguf").fields) - set(GGUFReader("bug.gguf").fields)


class Conversion(Case):
    """The file that is written with the gguf package `bad` lacks `key`."""

    bad: str
    key: str
    chat = False
    bug, twin = Command("compare hf:model bug.gguf"), Command("compare hf:model twin.gguf")

    def prove(self):
        inside(INSTALLED, _save, self.chat)
        inside(INSTALLED, _convert, "twin.gguf")
        inside(self.bad, _convert, "bug.gguf")
        lost = inside(INSTALLED, _lost_keys)
        return require(self.key in lost, f"the file lacks {', '.join(sorted(lost)) or 'nothing'}")


class GgufLosesMerges(Conversion):
    """tokenizers 0.20 saves each merge as a pair, and the converter takes only strings."""

    report = f"{LLAMA_CPP}/issues/9692"
    bad, key = "gguf0100 sentencepiece", "tokenizer.ggml.merges"
    place, cause = r"^tokenizer", (r"merges",)


class GgufLosesChatTemplate(Conversion):
    """transformers saves the template as chat_template.jinja, which the converter does not read."""

    report = f"{LLAMA_CPP}/pull/14508"
    bad, key, chat = "gguf0162 sentencepiece", "tokenizer.chat_template", True
    place, cause = r"^chat.template", (r"(no|lacks|without|missing) (a |the )?(chat )?template",)
