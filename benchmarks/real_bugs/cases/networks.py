"""Networks of transformers that changed with a release, or with the attention's implementation."""

from real_bugs.case import Case, Command, require, require_gaps
from real_bugs.plain import DECODER, SMALL, gap, gap_between, random_model, saved_outputs
from real_bugs.releases import INSTALLED, inside

ISSUES = "https://github.com/huggingface/transformers/issues"
PULLS = "https://github.com/huggingface/transformers/pull"
T5 = {"vocab_size": 128, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}


class Upgrade(Case):
    """One folder, saved under the releases `before`, gives other results under those `after`."""

    before: str
    after: str
    fixed = None

    @property
    def bug(self):
        return Command("compare hf:model hf:model", pythons=(self.before, self.after))

    @property
    def twin(self):
        return None if self.fixed is None else Command(self.bug.line, pythons=(self.before, self.fixed))

    def others(self):
        return [self.after] if self.fixed is None else [self.after, self.fixed]


class NetworkUpgrade(Upgrade):
    architecture: str
    settings: dict
    lengths = (16,)
    """The bug shows on the last, and on no other."""

    def prove(self):
        right = inside(self.before, _saved_outputs, self.architecture, self.lengths, self.settings)
        bad, *fixed = (inside(on, _saved_outputs, self.architecture, self.lengths) for on in self.others())
        *short, long = map(gap, right, bad)
        require(max(short, default=0) < 1e-4, f"short inputs differ too, by {max(short, default=0):.2g}")
        return require_gaps(long, *(gap(right[-1], each[-1]) for each in fixed))


def _saved_outputs(architecture, lengths, settings=None):
    return [saved_outputs(architecture, length, settings) for length in lengths]


class OptScaledTwice(NetworkUpgrade):
    """OPT scales its queries, and then has the attention function scale the scores again."""

    report = f"{ISSUES}/38277"
    before, after, fixed = "tf4513", "tf4521", "tf4533"
    architecture = "OPTForCausalLM"
    settings = SMALL | {"word_embed_proj_dim": 32, "ffn_dim": 64, "init_std": 0.2}
    place, cause = r"layers\.0\.self_attn(\.scaling)?$", (r"scal(e|ing)|mul\(0\.25",)


class Qwen2WindowOnWhenOff(NetworkUpgrade):
    """Attention is masked to sliding_window although use_sliding_window is false."""

    report = f"{ISSUES}/38002"
    before, after = "tf4513", "tf4533"
    architecture, lengths = "Qwen2ForCausalLM", (200, 400)
    twin = Command("compare hf:model hf:model", pythons=(after, "tf4576"))
    settings = DECODER | {"sliding_window": 256, "use_sliding_window": False}
    place, cause = r"layers\.0\.self_attn$|^model$|sliding_window", (r"window",)


class Umt5EmbeddingUntied(NetworkUpgrade):
    """The encoder's table is no longer tied to the shared one, which alone is in the checkpoint."""

    report = f"{ISSUES}/43992"
    before, after, fixed = "tf4576", "tf500", INSTALLED
    architecture = "UMT5EncoderModel"
    settings = T5 | {"tie_word_embeddings": False}
    place, cause = r"embed_tokens", (r"not loaded|unloaded|missing|lacks|uninitiali|\b(un)?tied?\b",)


class Olmo3YarnOnSlidingLayers(NetworkUpgrade):
    """YaRN is meant for the layers with full attention, and is applied to those with a window too."""

    report = f"{PULLS}/45945"
    before, after, fixed = "tf4576", "tf500", INSTALLED
    architecture = "Olmo3ForCausalLM"
    settings = DECODER | {
        "eos_token_id": 2,
        "rope_theta": 500000.0,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 64,
        "max_position_embeddings": 1024,
        "rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128},
    }
    place, cause = (
        r"rotary_emb|layers\.0\.self_attn$",
        (r"yarn|rope_(scaling|type)|attention_(scaling|factor)",),
    )


class RopeBaseLostOnDowngrade(NetworkUpgrade):
    """Version 5 saves rope_theta under rope_parameters. Version 4 ignores that, and takes 10,000."""

    report = "https://github.com/vllm-project/vllm/pull/42624"
    before, after, fixed = INSTALLED, "tf4576", "tf500"
    architecture = "LlamaForCausalLM"
    settings = DECODER | {"rope_theta": 500000.0}
    place, cause = r"rotary_emb|rope_", (r"rope_theta",)


class Zamba2StateLostBetweenChunks(NetworkUpgrade):
    """The plain Mamba path sums over the wrong axis, so no state passes from one chunk to the next."""

    report = f"{ISSUES}/47475"
    before, after = "tf4576", INSTALLED
    architecture, lengths = "Zamba2ForCausalLM", (48, 160)
    settings = DECODER | {
        "layers_block_type": ["mamba", "hybrid"],
        "chunk_size": 64,
        "n_mamba_heads": 2,
        "mamba_d_state": 8,
        "max_position_embeddings": 512,
    }
    place, cause = r"layers\.0\.mamba$", (r"chunk",)


def _loaded_dtype(save=False):
    import transformers

    if save:
        random_model("XLMRobertaModel", SMALL).half().save_pretrained("model")
    return str(transformers.AutoModel.from_pretrained("model").dtype)


class DefaultDtypeBecameAuto(Upgrade):
    """from_pretrained gave float32, and gives the checkpoint's dtype from 5.0 on."""

    report = "https://github.com/embeddings-benchmark/results/pull/656"
    before, after = "tf4576", "tf500"
    cause = (r"dtype", r"float16")

    def prove(self):
        before, after = inside(self.before, _loaded_dtype, save=True), inside(self.after, _loaded_dtype)
        return require(before != after, f"{before} became {after}")


def _gap_of_fused_attention(architecture, settings=None):
    eager = saved_outputs(architecture, 16, settings, attn_implementation="eager")
    return gap(eager, saved_outputs(architecture, 16, attn_implementation="sdpa"))


_EAGER_AND_FUSED = "compare hf:model,attn_implementation=eager hf:model,attn_implementation=sdpa"


class Gpt2ScaleIgnoredBySdpa(Case):
    """Only eager attention divides the scores by the layer's number, as the config asks."""

    report = f"{ISSUES}/44380"
    bug, twin = Command(_EAGER_AND_FUSED, "tf500"), Command(_EAGER_AND_FUSED)
    place, cause = r"h\.1\.attn(\.config\.\w+|\.scal\w+)?$", (r"scal(e|ing)",)

    def prove(self):
        settings = SMALL | {"initializer_range": 0.2, "scale_attn_by_inverse_layer_idx": True}
        settings |= {"bos_token_id": 1, "eos_token_id": 2}
        bug = inside("tf500", _gap_of_fused_attention, "GPT2LMHeadModel", settings)
        return require_gaps(bug, inside(INSTALLED, _gap_of_fused_attention, "GPT2LMHeadModel"))


class Gemma2SoftCapIgnoredBySdpa(Case):
    """Fused attention cannot cap the scores, and leaves the cap out."""

    report = f"{ISSUES}/32877"
    bug = Command(_EAGER_AND_FUSED, "tf500")
    place, cause = r"layers\.0\.self_attn(\.config\.\w+|\.attn_\w+)?$", (r"soft.?cap|tanh",)

    def prove(self):
        settings = DECODER | {"head_dim": 16, "query_pre_attn_scalar": 16, "initializer_range": 0.5}
        return require_gaps(inside("tf500", _gap_of_fused_attention, "Gemma2ForCausalLM", settings))


class BufferUninitialisedAfterLoading(Case):
    """from_pretrained leaves a custom model's non-persistent buffer as uninitialised memory."""

    report = f"{ISSUES}/48892"
    bug, twin = Command("check custom.py:new", "tf500"), Command("check custom.py:new", "tf4576")
    place, cause = r"frequencies", (r"persistent|uninitiali|not saved|no checkpoint|come back|not.restored",)

    def prove(self):
        gaps = (
            inside(c.on, gap_between, "custom.py:new", "custom.py:reloaded") for c in (self.bug, self.twin)
        )
        return require_gaps(*gaps)


def _gaps_of_the_cache():
    import torch
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4}
    settings = SMALL | sizes | {"initializer_range": 0.1}
    random_model("LlamaForCausalLM", settings).bfloat16().save_pretrained("model")
    ids, gaps = torch.randint(128, (1, 40)), []
    for dtype in (torch.bfloat16, torch.float32):
        model = transformers.LlamaForCausalLM.from_pretrained("model", dtype=dtype)
        cache = transformers.DynamicCache()
        steps = [model(token, past_key_values=cache).logits for token in ids.split(1, dim=1)]
        gaps.append((torch.cat(steps, 1) - model(ids).logits).abs().max().item())
    return gaps


class SoundCacheInBfloat16(Case):
    """No bug: in bfloat16, rounding alone gives other logits with the key-value cache than without."""

    report = f"{ISSUES}/25420"
    twin = Command("check hf:model,dtype=bfloat16")

    def prove(self):
        narrow, wide = inside(INSTALLED, _gaps_of_the_cache)
        return require(narrow > 1e-3 and wide < 1e-4, f"logits off by {narrow:.2g}, in float32 by {wide:.2g}")
