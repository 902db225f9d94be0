"""A sentence-transformers folder: the transformer with its pooling and whatever follows."""

from __future__ import annotations

from typing import Any

from stillsame.backends.registry import running
from stillsame.core.runner import Inputs
from stillsame.core.values import Array
from stillsame.errors import UsageError
from stillsame.targets import pretrained
from stillsame.targets.libraries.saved import Saved, imported
from stillsame.targets.seeding import seeded
from stillsame.targets.spec import TargetSpec
from stillsame.targets.target import Repository, Target, Trust

_ALONE = "library=transformers"


def load(spec: TargetSpec, trust: Trust) -> Target:
    saved = Saved(spec)
    kind = saved.settings("config_sentence_transformers.json").get("model_type", "SentenceTransformer")
    if kind != "SentenceTransformer" or "subfolder" in saved.options or spec.weights:
        target = pretrained.load_pretrained(spec, trust)
        target.notes.append(f"Of {spec.label} only the transformer was loaded, without the modules after it.")
        return target
    imported("sentence_transformers", spec, f", or add ,{_ALONE} for its transformer without the pooling")
    from stillsame.targets.libraries.sentence_model import SentenceModel

    repository = Repository(spec.location, {**saved.options, "trust_remote_code": trust.remote_code})
    options = pretrained.options_in(spec.arguments, pretrained.MODEL_OPTIONS)
    options["dtype"] = pretrained.dtype_named(options.get("dtype", "float32"))
    options.update(use_safetensors=None if trust.pickle else True, weights_only=not trust.pickle)
    with pretrained.hub_switches(trust):
        changes, notes = _settings(spec, repository, trust)
        remedy = (
            f"Check its files. Pickled weights need --trust-pickle; {_ALONE} loads the transformer alone."
        )
        with seeded(), pretrained.explained(f"{spec.label} could not be built", remedy):
            model = SentenceModel.loaded(repository, model_kwargs=options, config_kwargs=changes)
    return Target(spec, model.eval(), repository=repository, notes=notes)


def _settings(spec: TargetSpec, repository: Repository, trust: Trust) -> tuple[dict[str, Any], list[str]]:
    """The config's settings that the arguments change, checked as for any transformers model."""
    names = spec.arguments.keys() - {*pretrained.REPOSITORY_OPTIONS, *pretrained.MODEL_OPTIONS}
    if not (names or "attn_implementation" in spec.arguments or Saved(spec).file("config.json")):
        return {}, []
    config = pretrained.load_config(repository, trust)
    notes = pretrained.apply_settings(config, spec.arguments)
    attention = spec.arguments.get("attn_implementation", config._attn_implementation)
    pretrained.check_attention(attention, remote_code=trust.remote_code)
    return {key: getattr(config, key) for key in (name.partition(".")[0] for name in names)}, notes


def stop_at_the_same_step(a: Target, b: Target, inputs_a: Any, inputs_b: Any) -> None:
    """An export often holds the transformer alone. The side that pools is then cut to match it."""
    for ours, other, inputs in ((a, b, inputs_b), (b, a, inputs_a)):
        if not pretrained.is_sentence_model(ours.model) or pretrained.is_sentence_model(other.model):
            continue
        ranks = _output_ranks(other, inputs)
        if any("sentence_embedding" in name for name in ranks) and 3 in ranks.values():
            ours.model.returns = ("token_embeddings", "sentence_embedding")
        elif 3 in ranks.values() and ours.model.transformers_model is not None:
            ours.model = ours.model.transformers_model
            if 2 not in ranks.values() and hasattr(ours.model, "pooler"):
                ours.model.pooler = None  # BERT's own, whose result sentence-transformers never reads
            ours.notes.append(
                f"{other.spec.label} returns a vector for each token, so it was compared with the "
                f"transformer of {ours.spec.label}. The pooling was not compared."
            )


def _output_ranks(target: Target, inputs: Any) -> dict[str, int]:
    try:
        with running(target.model, target.spec.label, target.reset) as runner:
            run = runner.run(Inputs.of(inputs))
    except UsageError:  # the comparison meets it again, and says which side it is
        return {}
    outputs = {} if run.failure else run.outputs
    return {name: leaf.data.ndim for name, leaf in outputs.items() if isinstance(leaf, Array)}
