"""Steps of PEFT that should leave a model's outputs alone: wrapping, merging, combining, saving."""

from real_bugs.case import Case, Command, require, require_gaps
from real_bugs.plain import gap_between
from real_bugs.releases import INSTALLED, inside

PEFT = "https://github.com/huggingface/peft"
_EMBEDDING_SCALE = r"embed_scale|5\.65|0\.176"  # by name, or the root of the hidden size or its inverse


class Step(Case):
    """The functions `before` and `after` of models/adapters.py give other outputs under `bad`."""

    before: str
    after: str
    bad, fixed = "peft0151 tf4513", INSTALLED

    @property
    def bug(self):
        return Command(f"compare adapters.py:{self.before} adapters.py:{self.after}", self.bad)

    @property
    def twin(self):
        return None if self.fixed is None else Command(self.bug.line, self.fixed)

    def prove(self):
        targets = self.bug.line.split()[1:]
        return require_gaps(
            *(inside(each.on, gap_between, *targets) for each in (self.bug, self.twin) if each)
        )


class LoraBiasMergedUnscaled(Step):
    """A LoRA bias is merged without the factor alpha / r that the forward pass gives it."""

    report = f"{PEFT}/issues/2486"
    before, after, fixed = "with_bias", "merged,of=with_bias", "peft0160 tf4513"
    place, cause = r"layers\.0\.self_attn\.q_proj", (r"\bbias",)


class LoraConvPaddedWithZeros(Step):
    """The adapter of a convolution pads with zeros, whatever the convolution's own padding mode."""

    report = f"{PEFT}/issues/3697"
    before, after = "on_convolution", "merged,of=on_convolution"
    place, cause = r"\bsmooth\b", (r"padding.mode|reflect|border",)


class LoraMergedIntoTiedEmbedding(Step):
    """Merging an adapter on lm_head also changes the embedding that shares its weight."""

    report = f"{PEFT}/issues/2018"
    before, after, fixed = "on_head", "merged,of=on_head", None
    place, cause = r"embed_tokens", (r"\b(un)?tied?\b|\bshare",)


class TrainedHeadTiedAgainOnLoading(Step):
    """A head in modules_to_save is trained apart from the embedding, but the config still ties them."""

    report = f"{PEFT}/issues/2777"
    before, after, fixed = "with_own_head", "merged_and_reloaded,of=with_own_head", None
    place, cause = r"lm_head", (r"\b(un)?tied?\b|tie_word|\bshare",)


class TrainableTokensSkipScale(Step):
    """Making some tokens trainable drops the factor by which Gemma 3 scales its embeddings."""

    report = f"{PEFT}/issues/2809"
    before, after = "gemma", "with_trainable_tokens"
    place, cause = r"embed_tokens", (_EMBEDDING_SCALE,)


class LoraOnEmbeddingSkipsScale(Step):
    """An adapter on Gemma 3's embedding is not scaled with it, until it is merged."""

    report = f"{PEFT}/pull/2825"
    before, after = "on_embedding", "merged,of=on_embedding"
    place, cause = r"embed_tokens", (_EMBEDDING_SCALE,)


class SetScaleForgetsRslora(Step):
    """Setting the scale to 1 divides by the rank, where a rank-stabilised adapter divides by its root."""

    report = f"{PEFT}/issues/2733"
    before, after = "rank_stabilised", "at_full_scale"
    place, cause = r"layers\.0\.self_attn\.q_proj", (r"scaling|rslora",)


class CombinedRsloraTooStrong(Step):
    """An adapter combined from one rank-stabilised adapter, with weight 1, is stronger by the rank's root."""

    report = f"{PEFT}/pull/3449"
    before, after = "rank_stabilised", "combined"
    place, cause = r"layers\.0\.self_attn\.q_proj", (r"scaling|rslora|\b2 times|times 2\b",)


class BatchNormStatisticsNotSaved(Step):
    """Training an adapter moves the base model's running statistics, which the adapter's file lacks."""

    report = f"{PEFT}/issues/1732"
    before, after, bad, fixed = "trained", "adapter_reloaded", INSTALLED, None
    place, cause = r"\bnorm\b", (r"running_(mean|var)|running statistics",)


class SoundMergeRounds(Case):
    """No bug: a merged adapter gives slightly other logits, by rounding alone."""

    report = f"{PEFT}/issues/1035"
    twin = Command("compare adapters.py:on_opt adapters.py:merged,of=on_opt")

    def prove(self):
        size = inside(INSTALLED, gap_between, *self.twin.line.split()[1:])
        return require(0 < size < 1e-4, f"logits off by {size:.2g}")
