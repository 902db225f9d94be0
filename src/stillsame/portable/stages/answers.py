"""What turns a network's output into the answer: label names, or pooling, normalisation and prompts."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from .media import summary
from .stage import Stage, plain, shallow_copy


class Labels(Stage):
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings

    @classmethod
    def of(cls, config: Any) -> Labels:
        names = {str(number): name for number, name in (config.id2label or {}).items()}
        return cls({"id2label": names, "problem_type": getattr(config, "problem_type", None)})

    def settings(self) -> dict[str, Any]:
        return dict(plain(self._settings))

    def changed(self, settings: dict[str, Any]) -> Labels:
        return Labels({**self._settings, **settings})

    def ask_labels(self) -> dict[str, Any]:
        names = self._settings.get("id2label") or self._settings.get("label_names") or {}
        return {"labels": plain(names if isinstance(names, dict) else dict(enumerate(names)))}

    def ask_scores(self) -> dict[str, Any]:
        """As a classification pipeline chooses."""
        kind, alone = self._settings.get("problem_type"), len(self.ask_labels()["labels"]) == 1
        by_kind = {"regression": "nothing", "multi_label_classification": "sigmoid"}
        return {"scores go through": by_kind.get(str(kind), "sigmoid" if alone else "softmax")}


class Embeddings(Stage):
    """Of a SentenceTransformer. Modules with weights belong to the network."""

    _ATTRIBUTES = ("prompts", "default_prompt_name", "truncate_dim")

    def __init__(self, model: Any) -> None:
        self.model = model

    def _named(self, class_name: str) -> list[str]:
        return [key for key, module in self.model._modules.items() if type(module).__name__ == class_name]

    def settings(self) -> dict[str, Any]:
        found = {name: getattr(self.model, name, None) for name in self._ATTRIBUTES}
        for key in self._named("Pooling")[:1]:
            found.update(self.model._modules[key].get_config_dict())
        # Its property writes the default into the model.
        similarity = getattr(self.model, "_similarity_fn_name", None) or "cosine"
        return dict(
            plain({**found, "normalize": bool(self._named("Normalize")), "similarity_fn_name": similarity})
        )

    def changed(self, settings: dict[str, Any]) -> Embeddings:
        model, pooling = shallow_copy(self.model), {}
        for name, value in settings.items():
            if name == "normalize":
                for key in self._named("Normalize"):
                    del model._modules[key]
                if value:
                    model._modules[str(len(self.model._modules))] = _normalize().eval()
            elif name in (*self._ATTRIBUTES, "similarity_fn_name"):
                setattr(model, name, value)
            else:
                pooling[name] = value
        for key in self._named("Pooling")[: bool(pooling)]:
            old = model._modules[key]
            model._modules[key] = type(old)(**{**old.get_config_dict(), **pooling}).train(old.training)
        return Embeddings(model)

    def ask_pooling(self) -> dict[str, Any]:
        """On made-up token vectors, so that the network has no part in it."""
        torch = sys.modules["torch"]
        vectors = np.random.RandomState(0).standard_normal((3, 7, 16)).astype(np.float32)
        mask = [[1] * 7, [1] * 4 + [0] * 3, [0] * 2 + [1] * 5]
        features = {"token_embeddings": torch.tensor(vectors), "attention_mask": torch.tensor(mask)}
        features["prompt_length"] = 2
        for key in self._named("Pooling"):
            features = self.model._modules[key](features)
        pooled = features.get("sentence_embedding", features["token_embeddings"])
        return {"embeddings": summary(pooled.numpy())}

    def ask_embeddings(self) -> dict[str, Any]:
        settings = self.settings()
        prompts = {name: text for name, text in (settings["prompts"] or {}).items() if text}
        return {
            "normalised": settings["normalize"],
            "cut to": settings["truncate_dim"],
            "similarity": settings["similarity_fn_name"],
            "prompts": prompts,
            "default prompt": prompts.get(settings["default_prompt_name"]),
        }

    def ask_embed(self, texts: list[str]) -> dict[str, Any]:
        model = shallow_copy(self.model)
        names = [
            None,
            *(name for name in ("query", "document") if name in (getattr(model, "prompts", None) or ())),
        ]
        return {str(name): np.asarray(model.encode(texts, prompt_name=name)) for name in names}


def _normalize() -> Any:
    """Its module has moved between versions."""
    loaded = [
        module for name, module in sys.modules.copy().items() if name.startswith("sentence_transformers.")
    ]
    return next(vars(m)["Normalize"] for m in loaded if isinstance(vars(m).get("Normalize"), type))()
