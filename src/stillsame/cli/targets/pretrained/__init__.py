"""Models from the Hugging Face hub, or from a folder saved by transformers."""

from __future__ import annotations

import sys
from typing import Any

from stillsame.backends.registry import RemoteModel
from stillsame.errors import UsageError, one_line


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        problem = (
            "is not installed" if error.name == "transformers" else f"fails to import ({one_line(error)})"
        )
        raise UsageError(
            f"This target needs transformers, which {problem}. "
            "Install stillsame with its hf extra: pip install '.[hf]' in a clone."
        ) from None
    return transformers


def is_transformers_model(model: object) -> bool:
    if isinstance(model, RemoteModel):
        return hasattr(model, "main_input_name")
    # If its module was never imported, no such model exists, and importing it takes seconds.
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)
