"""Says what a step bought, in bytes and in seconds, and what it cost."""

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
    if "speed" in before and "speed" in after:
        for work in ("prompt", "decode") if after["speed"]["decode"] else ("prompt",):
            old, new = TokensPerSecond(**before["speed"][work]), TokensPerSecond(**after["speed"][work])
            gain |= {f"{work}_ratio": new.median / old.median, work: new.against(old)}
    split = "test" if "test" in after else "valid"
    measure = task_named(after["task"]).quality
    if split in after and before[split][measure.key] > 0:
        gain[f"{measure.key}_change"] = after[split][measure.key] / before[split][measure.key] - 1
    if "other" in after and before["other"]["bits_per_byte"] > 0:
        gain["other_text_change"] = after["other"]["bits_per_byte"] / before["other"]["bits_per_byte"] - 1
    return gain
