"""Measures what a run left on disk. Every figure comes from a reloaded file."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from parelm.core.config import Config, TokenLimit
from parelm.core.files import StoredFormat, size_on_disk
from parelm.data.store import TokenStore
from parelm.evaluation.generation import Sampling, generate_text
from parelm.evaluation.llamacpp import LlamaRuntime
from parelm.evaluation.micronet_score import micronet_score
from parelm.evaluation.runtime import Runtime, TorchRuntime
from parelm.evaluation.scoring import score
from parelm.evaluation.speed import measure_speeds
from parelm.models.folder import WEIGHTS_FILE, read_folder
from parelm.models.record import sparsity
from parelm.models.weights import count_parameters
from parelm.report.gains import describe_gain

log = logging.getLogger(__name__)

REPORT_FORMAT = StoredFormat("parelm-report", 1)
AUTO_BUDGET = 5e11  # Parameters × tokens for each score: some ten seconds on a laptop.
_PROMPT_TOKENS = 12
_SAMPLE = Sampling(max_tokens=80, seed=0)
_LARGE_MODEL = 20_000_000  # Parameters, above which timing uses fewer rounds.


class ReportConfig(Config):
    max_tokens: TokenLimit = "auto"
    speed: bool = True


@dataclass(frozen=True)
class FinishedStage:
    name: str
    folder: Path
    parent: str | None  # The stage that it continued or learned from, and is compared with.
    facts: dict[str, Any]  # What training recorded.


def measure_run(
    stages: Sequence[FinishedStage],
    exports: Sequence[dict[str, Any]],
    stores: dict[str, TokenStore],
    max_tokens: int | None,
    device: torch.device,
    timed: bool,
) -> dict[str, Any]:
    """`stores` holds the splits to score. This is the only place that sees the test split."""

    def quality(runtime: Runtime, context: int) -> dict[str, Any]:
        return {
            name: asdict(score(runtime, store, context, None, max_tokens)) for name, store in stores.items()
        }

    stage_rows, export_rows, running = [], [], []
    for stage in stages:
        log.info("Measuring %s", stage.name)
        bundle = read_folder(stage.folder)
        bundle.model.to(device)
        runtime: Runtime = TorchRuntime(bundle)
        row: dict[str, Any] = {
            "name": stage.name,
            "parent": stage.parent,
            "parameters": count_parameters(bundle.model),
            "sparsity": sparsity(bundle.model),
            "bytes": size_on_disk(stage.folder / WEIGHTS_FILE),
            **quality(runtime, bundle.context),
            **stage.facts,
        }
        if (challenge := micronet_score(bundle.model)) is not None:
            row["micronet"] = asdict(challenge)
        stage_rows.append(row)
        running.append((row, runtime))
    for export in exports:
        path, was_run = Path(export["path"]), export["agreement"] is not None
        row = {"name": path.name, "parent": stages[-1].name, **export, "path": path.name, "run": was_run}
        row |= {key: stage_rows[-1][key] for key in ("parameters", "sparsity")}
        if export["format"] == "gguf" and was_run:
            log.info("Measuring %s", path.name)
            runtime = LlamaRuntime(path)
            row |= quality(runtime, bundle.context)
            running.append((row, runtime))
        export_rows.append(row)

    if timed:
        rounds = 3 if max(row["parameters"] for row in stage_rows) > _LARGE_MODEL else 7
        for (row, _), speed in zip(
            running, measure_speeds([each for _, each in running], rounds), strict=True
        ):
            row["speed"] = asdict(speed)
    by_name = {row["name"]: row for row in stage_rows}
    for row in (*stage_rows, *export_rows):
        row["gain"] = None if row["parent"] is None else describe_gain(by_name[row["parent"]], row)
    last = running[-1][0]
    overall = None if last is stage_rows[0] else describe_gain(stage_rows[0], last)
    sample = _sample(runtime, stores["valid"])
    return REPORT_FORMAT.stamp(
        {"stages": stage_rows, "exports": export_rows, "overall": overall, "sample": sample}
    )


def _sample(runtime: Runtime, store: TokenStore) -> dict[str, str]:
    prompt = runtime.codec.decode(store.ids[: min(_PROMPT_TOKENS, runtime.context)].tolist())
    return {"prompt": prompt, "continuation": "".join(generate_text(runtime, prompt, _SAMPLE))}
