"""A PEFT adapter folder: the base model that it names, with the adapter on it, unmerged."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors

from stillsame.errors import UsageError
from stillsame.targets.libraries.saved import Saved, imported
from stillsame.targets.pretrained import explained, import_transformers, load_pretrained
from stillsame.targets.seeding import seeded
from stillsame.targets.spec import TargetSpec
from stillsame.targets.target import Repository, Target, Trust
from stillsame.targets.weights import key_findings

# A base model is often saved with another head than the one that was tuned.
_HEADS = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


def load(spec: TargetSpec, trust: Trust) -> Target:
    peft, saved = imported("peft", spec), Saved(spec)
    settings = saved.settings("adapter_config.json")
    weights = saved.safe_weights(trust, "adapter_model.safetensors")
    base = _base(spec, settings, trust)
    if saved.file("tokenizer_config.json"):
        base.repository = Repository(spec.location, {**saved.options, "trust_remote_code": trust.remote_code})
    remedy = "Check that base= is the model that it was trained on. A classifier may need num_labels=N."
    with seeded(), explained(f"The adapter {spec.label} does not load on its base model", remedy):
        shapes = _shapes(weights) if weights else {}
        _make_room_for_added_tokens(base.model, shapes)
        model = peft.PeftModel.from_pretrained(base.model, spec.location, **saved.options).eval()
    if weights:  # peft only warns of an adapter that does not fit, and runs the base model
        wanted = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        known = wanted.keys() | model.state_dict().keys()
        missing, unused = [k for k in wanted if k not in shapes], [k for k in shapes if k not in known]
        base.findings.extend(key_findings(str(weights), missing, unused, {}))
    return replace(base, spec=spec, model=model, loaded={})  # the adapter may bring what its base lacks


def _base(spec: TargetSpec, settings: dict[str, Any], trust: Trust) -> Target:
    arguments = {
        name: value for name, value in spec.arguments.items() if name not in ("revision", "subfolder")
    }
    name = arguments.pop("base", None)
    if name is None and settings.get("revision"):
        arguments["revision"] = settings["revision"]
    if not (name := name or settings.get("base_model_name_or_path")):
        raise UsageError(f"The adapter {spec.label} names no base model. Write {spec.label},base=FOLDER.")
    name = str(Path(name).expanduser()) if str(name).startswith("~") else str(name).removeprefix("hf:")
    head = _HEADS.get(settings.get("task_type") or "") or (settings.get("auto_mapping") or {}).get(
        "base_model_class", ""
    )
    base = TargetSpec("pretrained", name, arguments=arguments)
    try:
        return load_pretrained(base, trust, getattr(import_transformers(), head, None))
    except UsageError as error:
        raise UsageError(
            f"{error}\nThat is the base model of {spec.label}. For another, write {spec.label},base=FOLDER."
        ) from None


def _shapes(weights: Path) -> dict[str, list[int]]:
    with safetensors.safe_open(weights, "pt") as file:
        return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118 (no dict)


def _make_room_for_added_tokens(model: Any, shapes: dict[str, list[int]]) -> None:
    """An adapter that was trained with more tokens holds the whole embedding table."""
    if model.main_input_name != "input_ids":
        return
    table = model.get_input_embeddings()
    path = next(path for path, module in model.named_modules() if module is table)
    for key in (f"base_model.model.{path}.weight", f"base_model.model.{path}.base_layer.weight"):
        if key in shapes and shapes[key][0] != len(table.weight):
            model.resize_token_embeddings(shapes[key][0], mean_resizing=False)
