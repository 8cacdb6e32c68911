"""Says what a step bought, in bytes and in seconds, and what it cost."""

import math
from typing import Any

from parelm.evaluation.speed import TokensPerSecond
from parelm.tasks.registry import task_named

_SAME_SIZE = 0.05


def size_change(before: int, after: int) -> str:
    if abs((ratio := before / after) - 1) < _SAME_SIZE:
        return "same size"
    return f"{ratio:.1f}x smaller" if ratio > 1 else f"{1 / ratio:.1f}x larger"


def is_perplexity(row: dict[str, Any], split: str) -> bool:
    """Whether the model's quality is its loss on tokens, under whichever name."""
    return task_named(row["task"]).quality.better == "lower" and "perplexity" in row[split]


def describe_gain(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    gain: dict[str, Any] = {
        "from": before["name"],
        "to": after["name"],
        "size_ratio": before["bytes"] / after["bytes"],
        "size": size_change(before["bytes"], after["bytes"]),
    }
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
    if is_perplexity(after, split):
        nats = new["loss"] - old["loss"]
        if old.get("bits_per_byte"):  # By the byte, since the vocabularies may differ.
            nats = (new["bits_per_byte"] / old["bits_per_byte"] - 1) * old["loss"]
        # The logarithm of a likelihood ratio has twice the KL divergence as its variance.
        variance = 2 * max(abs(nats), divergence.get("nats", 0))
        return math.expm1(min(nats, 700)), math.sqrt(min(variance, 700) / new["tokens"])
    change, scale = new[quality.key] - old[quality.key], abs(old[quality.key]) or 1.0
    differing = max(abs(change), 1 - divergence.get("same_top_token", 1))
    error = math.sqrt(differing / (new.get("examples") or new["tokens"]))
    if (margin := new.get(f"{quality.key}_margin")) is not None:  # Half of a 95% interval.
        error = margin / 2
    return (change if quality.better == "lower" else -change) / scale, error / scale
