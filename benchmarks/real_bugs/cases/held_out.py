"""Cases that were written last, and that nothing was mended for. They show how far the mending carries."""

from real_bugs.case import require_gaps
from real_bugs.cases.adapters import PEFT, Step
from real_bugs.cases.exports import Export
from real_bugs.cases.networks import ISSUES, T5, Upgrade
from real_bugs.plain import first_output, gap, random_model
from real_bugs.releases import INSTALLED, inside


class TwoDoraAdaptersMergeOtherwise(Step):
    """Two DoRA adapters on one layer are normalised one after the other when merged, but apart when run."""

    report = f"{PEFT}/issues/3608"
    before, after, fixed = "with_two_doras", "merged,of=with_two_doras", None
    place, cause = r"layers\.0\.self_attn\.q_proj", (r"magnitude|\bnorm\b|factor for each",)


class DoraUnmergedOnWrongAxis(Step):
    """Unmerging DoRA from GPT-2's transposed weights divides the rows where merging scaled the columns."""

    report = f"{PEFT}/issues/3531"
    before, after = "dora_on_gpt2", "unmerged,of=dora_on_gpt2"
    place, cause = r"h\.0\.attn\.c_proj", (r"transpos|fan_in_fan_out|factor for each",)


class Ia3UnmergeScalesBiasAgain(Step):
    """Unmerging IA3 from a convolution multiplies the bias again, where it should divide."""

    report = f"{PEFT}/pull/3149"
    before, after = "ia3_on_convolution", "unmerged,of=ia3_on_convolution"
    place, cause = r"\bstem\b", (r"\bbias",)


class CombinedAdapterLosesBias(Step):
    """An adapter combined from one with a LoRA bias, with weight 1, does not get that bias."""

    report = f"{PEFT}/issues/3761"
    before, after, fixed = "with_bias", "combined,of=with_bias", None
    place, cause = r"layers\.0\.self_attn\.q_proj", (r"\bbias|lora_bias",)


class BatchNormFoldedWithoutBeta(Export):
    """A batch norm is folded into a Gemm's bias as if the Gemm's beta were 1."""

    report = "https://github.com/microsoft/onnxscript/pull/3027"
    network, cause = "doubled_bias", (r"\bbeta|\bbias",)


def _translated(save=False):
    import torch
    import transformers
    from safetensors.torch import load_file, save_file

    if save:
        settings = T5 | {"tie_word_embeddings": False, "decoder_start_token_id": 0}
        random_model("T5ForConditionalGeneration", settings).save_pretrained("model")
        weights = load_file("model/model.safetensors")
        weights["decoder.embed_tokens.weight"] = weights.pop("shared.weight")
        save_file({k: v.clone() for k, v in weights.items()}, "model/model.safetensors", {"format": "pt"})
    ids = torch.arange(4, 20)[None]
    model = transformers.T5ForConditionalGeneration.from_pretrained("model")
    return first_output(model, {"input_ids": ids, "decoder_input_ids": ids})


class T5EncoderReadsTheHead(Upgrade):
    """From a checkpoint that has no shared.weight, the encoder's embedding is loaded from lm_head."""

    report = f"{ISSUES}/48154"
    before, after, fixed = "tf4576", "tf530", INSTALLED
    place, cause = r"embed_tokens|shared", (r"lm_head|\b(un)?tied?\b|tie_word",)

    def prove(self):
        right = inside(self.before, _translated, save=True)
        return require_gaps(*(gap(right, inside(releases, _translated)) for releases in self.others()))
