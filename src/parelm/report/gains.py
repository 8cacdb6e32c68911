"""Says what a step bought, in bytes and in seconds, and what it cost."""

import math
from typing import Any

from parelm.evaluation.speed import TokensPerSecond
from parelm.tasks.registry import task_named

_SAME_SIZE = 0.05


def describe_gain(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    ratio = before["bytes"] / after["bytes"]
    gain: dict[str, Any] = {"from": before["name"], "to": after["name"], "size_ratio": ratio}
    if abs(ratio - 1) < _SAME_SIZE:
        gain["size"] = "same size"
    else:
        gain["size"] = f"{ratio:.1f}x smaller" if ratio > 1 else f"{1 / ratio:.1f}x larger"
    if before["task"] != after["task"]:
        return gain
    # Only within one runtime.
    baseline = (
        after["original_speed"]
        if after.get("original_speed", {}).get("of") == before["name"]
        else before.get("speed")
    )
    if baseline is not None and "speed" in after and baseline["runtime"] == after["speed"]["runtime"]:
        gain["runtime"] = baseline["runtime"]
        for work in ("prompt", "decode") if after["speed"]["decode"] else ("prompt",):
            old, new = TokensPerSecond(**baseline[work]), TokensPerSecond(**after["speed"][work])
            gain |= {f"{work}_ratio": new.median / old.median, work: new.against(old)}
    split = "test" if "test" in after and "test" in before else "valid"
    measure = task_named(after["task"]).quality
    if split in after and split in before and before[split][measure.key] > 0:
        gain[f"{measure.key}_change"] = after[split][measure.key] / before[split][measure.key] - 1
    if "other" in after and "other" in before and before["other"]["bits_per_byte"] > 0:
        gain["other_text_change"] = after["other"]["bits_per_byte"] / before["other"]["bits_per_byte"] - 1
    return gain


def loss_between(before: dict[str, Any], after: dict[str, Any], split: str = "valid") -> tuple[float, float]:
    """The share by which perplexity rose, or a task's score fell, and its standard error.

    Both models met the same data, so the error comes only from where they differ.
    """
    old, new, divergence = before[split], after[split], after.get("divergence", {})
    quality = task_named(after["task"]).quality
    if after["task"] == "causal":  # By the byte, since the vocabularies may differ.
        nats = (new[quality.key] / old[quality.key] - 1) * old["loss"]
        # The logarithm of a likelihood ratio has twice the KL divergence as its variance.
        return math.expm1(min(nats, 700)), math.sqrt(
            2 * max(nats, divergence.get("nats", 0), 0) / new["tokens"]
        )
    change, scale = new[quality.key] - old[quality.key], abs(old[quality.key]) or 1.0
    differing = max(abs(change), 1 - divergence.get("same_top_token", 1))
    error = math.sqrt(differing / (new.get("examples") or new["tokens"]))
    return (change if quality.better == "lower" else -change) / scale, error / scale
