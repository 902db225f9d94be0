"""A SentenceTransformer that is called as its transformer is. Importing this imports the library."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sentence_transformers import SentenceTransformer

from stillsame.targets.target import Repository


class SentenceModel(SentenceTransformer):  # type: ignore[misc]
    main_input_name = "input_ids"
    returns: tuple[str, ...] = ("sentence_embedding",)

    @classmethod
    def loaded(cls, repository: Repository, **options: Any) -> SentenceModel:
        where = dict(repository.options)
        where["cache_folder"] = where.pop("cache_dir", None)
        model: SentenceModel = SentenceTransformer(repository.name, device="cpu", **where, **options)
        model.__class__ = cls  # afterwards: the library reads a folder by the name of the loading class
        return model

    def forward(
        self, input_ids: Any, attention_mask: Any = None, token_type_ids: Any = None, **rest: Any
    ) -> Any:
        if isinstance(input_ids, Mapping):  # the library's own call, from `encode`
            return super().forward(input_ids, **rest)
        given = {"input_ids": input_ids, "attention_mask": attention_mask, "token_type_ids": token_type_ids}
        features = super().forward({name: x for name, x in {**given, **rest}.items() if x is not None})
        features["sentence_embedding"] = features["sentence_embedding"][..., : self.truncate_dim]
        return {name: features[name] for name in self.returns}
