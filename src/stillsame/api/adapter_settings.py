"""Words a LoRA layer's `scaling` as the keys of adapter_config.json that peft computes it from."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stillsame.report import Finding
from stillsame.targets.target import Target
from stillsame.wording import listing

_SCALING = ("lora_alpha", "use_rslora", "r", "alpha_pattern", "rank_pattern")


def with_adapter_keys(finding: Finding, a: Target, b: Target) -> Finding:
    if finding.kind != "setting" or not (finding.where or "").endswith(".scaling"):
        return finding
    ours, theirs = _settings(a), _settings(b)
    keys = [key for key in ours if key in theirs and ours[key] != theirs[key]]
    if not keys:
        return finding
    values = listing(f"{key} is {ours[key]} in a and {theirs[key]} in b" for key in keys)
    wanted = listing(f"{key} to {ours[key]}" for key in keys)
    return replace(
        finding,
        message=f"{finding.message}, because {values}",
        fix=f"Set {wanted} in the adapter_config.json of b.",
    )


def _settings(target: Target) -> dict[str, str]:
    """As that file spells them. Of several adapters, the one at fault is not known."""
    configs: Any = getattr(target.model, "peft_config", None)
    if not isinstance(configs, Mapping) or len(configs) != 1:
        return {}
    (config,) = configs.values()
    return {key: json.dumps(getattr(config, key), sort_keys=True) for key in _SCALING if hasattr(config, key)}
