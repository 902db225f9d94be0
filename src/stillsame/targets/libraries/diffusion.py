"""One model of diffusers, such as a UNet, a transformer or a VAE, and inputs for it."""

from __future__ import annotations

import inspect
import sys
from typing import Any

import torch

from stillsame.errors import UsageError
from stillsame.portable.pretrained import loaded_parameters
from stillsame.targets.libraries.saved import Saved, imported
from stillsame.targets.pretrained import REPOSITORY_OPTIONS, dtype_named, explained, loading_notes
from stillsame.targets.seeding import seeded
from stillsame.targets.spec import TargetSpec
from stillsame.targets.target import Target, Trust
from stillsame.wording import listing, suggestion

_ROWS = 2
_TOKENS = 7
# These models take any size, and a pipeline's own (up to 1024) would cost minutes in float64.
_LARGEST_SIDE = 32


def load(spec: TargetSpec, trust: Trust) -> Target:
    diffusers, saved = imported("diffusers", spec), Saved(spec)
    config = saved.settings("config.json")
    if not config:
        parts = [
            n for n, part in saved.settings("model_index.json").items() if isinstance(part, list) and part[0]
        ]
        raise UsageError(
            f"{spec.label} is a whole pipeline. Name one of its models, as in {spec.label},subfolder=unet. "
            f"It has {listing(parts, limit=10)}."
        )
    with explained(f"{spec.label} could not be built", "Upgrade diffusers, or install what it needs."):
        model_class = getattr(diffusers, config["_class_name"])
    options = {name: value for name, value in spec.arguments.items() if name not in REPOSITORY_OPTIONS}
    dtype, variant = dtype_named(str(options.pop("dtype", "float32"))), options.pop("variant", None)
    known = inspect.signature(model_class.__init__).parameters.keys() - {"self"}
    for name in sorted(options.keys() - known):  # diffusers would ignore it
        raise UsageError(
            f"{name!r} is not a setting of this model or of its loader. {suggestion(name, known)}"
        )
    if not isinstance(dtype, torch.dtype):
        raise UsageError("diffusers does not keep the dtype of a saved model. Name one, as in dtype=float16.")
    remedy = "Check its files and arguments. Pickled weights need --trust-pickle."
    with seeded(), explained(f"{spec.label} could not be built", remedy):
        model, loading = model_class.from_pretrained(
            spec.location,
            torch_dtype=dtype,
            variant=variant,
            use_safetensors=None if trust.pickle else True,
            low_cpu_mem_usage=False,  # it would leave the weights that a checkpoint lacks without values
            output_loading_info=True,
            **saved.options,
            **options,
        )
    notes = list(loading_notes(spec.label, loading, may_resize=False))
    return Target(spec, model.eval(), notes=notes, loaded=loaded_parameters(model, loading["missing_keys"]))


def is_diffusers_model(model: object) -> bool:
    modeling = sys.modules.get("diffusers.models.modeling_utils")
    return modeling is not None and isinstance(model, modeling.ModelMixin)


def noisy_inputs(target: Target) -> dict[str, Any]:
    """By the names that its `forward` takes, at the sizes that its config gives."""
    config, takes = target.model.config, inspect.signature(target.model.forward).parameters
    generator = torch.Generator().manual_seed(0)

    def setting(*names: str) -> Any:
        found = next(filter(None, map(config.get, names)), None)
        return found[0] if isinstance(found, list | tuple) else found

    def noise(*shape: int | None) -> torch.Tensor | None:
        sizes = [size for size in shape if isinstance(size, int)]
        return torch.randn(_ROWS, *sizes, generator=generator) if len(sizes) == len(shape) else None

    halvings = 2 ** len(config.get("block_out_channels") or ())
    side = min(setting("sample_size") or 8, max(_LARGEST_SIDE, halvings))
    packed = "img_ids" in takes  # a row of patches, each with its place
    latent = (
        noise(side * side, setting("in_channels")) if packed else noise(setting("in_channels"), side, side)
    )
    text = setting("encoder_hid_dim", "joint_attention_dim", "caption_channels", "cross_attention_dim")
    made: dict[str, Any] = {
        "sample": latent,
        "hidden_states": latent,
        "timestep": torch.tensor([0.1, 0.9] if packed else [100, 900]),
        "encoder_hidden_states": noise(_TOKENS, text),
        "pooled_projections": noise(setting("pooled_projection_dim")),
        "class_labels": torch.arange(_ROWS) if setting("num_class_embeds", "num_embeds_ada_norm") else None,
        "guidance": torch.full((_ROWS,), 3.5) if setting("guidance_embeds") else None,
        "txt_ids": torch.zeros(_TOKENS, 3),
        "img_ids": torch.cartesian_prod(torch.zeros(1), *[torch.arange(float(side))] * 2),
    }
    if setting("addition_embed_type") == "text_time":  # a text vector, and six numbers for size and crop
        width = config["projection_class_embeddings_input_dim"] - 6 * config["addition_time_embed_dim"]
        made["added_cond_kwargs"] = {"text_embeds": noise(width), "time_ids": noise(6)}
    inputs = {name: made[name] for name in takes if made.get(name) is not None}
    needed = (n for n, p in takes.items() if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD)
    if lacking := [name for name in needed if name not in inputs]:
        raise UsageError(
            f"Inputs cannot be made for {target.spec.label}, which takes {listing(lacking)}. "
            "Pass --inputs FILE."
        )
    return inputs
