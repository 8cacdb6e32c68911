"""Which tokens a generator has replaced, as in ELECTRA."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from parelm.core.errors import UserError
from parelm.data.batch import IGNORED, Batch
from parelm.evaluation.task_scores import DetectionScores, area_under_curve, mean_of
from parelm.inference.generate import Sampling
from parelm.models.io.folder import Bundle
from parelm.models.native.electra import Electra
from parelm.runtimes.base import Runtime
from parelm.runtimes.pytorch import TorchRuntime
from parelm.tasks.base import WITH_RECOVERY, Column, Quality, Sample, Task
from parelm.tasks.language.masked import SHOWN_TOKENS, at_masks, framed, noted

if TYPE_CHECKING:
    from parelm.tasks.scorer import Scorer


class Replaced(Task):
    name = "replaced"
    noun = "an ELECTRA model"
    objective = "electra"
    contents = ("text", "sequences", "masked")
    reads_masks = True
    quality = Quality("auc", "AUC", "higher")
    columns = (
        Column("auc", "AUC", ".3f", WITH_RECOVERY),
        Column("recall", "recall", ".1%"),
        Column("generator_loss", "generator loss", ".4f"),
    )
    least_spread = 1.0

    def score(self, scorer: "Scorer", runtime: Runtime, electra: Electra | None) -> DetectionScores:
        whole = electra or electra_of(runtime)
        generator = TorchRuntime(Bundle(whole.generator, scorer.tokenizer, scorer.context))

        def work(batch: Batch) -> tuple[Tensor, ...]:
            shown = replaced_by(whole, batch)
            labels = shown.targets[shown.targets != IGNORED]
            return runtime.predictions(shown), labels, at_masks(generator, batch, scorer.tokenizer)[0]

        log_probs, labels, generator_losses = scorer.over_batches(runtime, work)
        odds, replaced = log_probs[:, 1] - log_probs[:, 0], labels == 1
        return DetectionScores(
            loss=mean_of(-log_probs.gather(1, labels[:, None])),
            accuracy=mean_of((odds > 0) == replaced),
            recall=mean_of(odds[replaced] > 0),
            precision=mean_of(replaced[odds > 0]) if (odds > 0).any() else 0.0,
            auc=area_under_curve(odds[replaced], odds[~replaced]),
            replaced=mean_of(replaced),
            generator_loss=mean_of(generator_losses),
            tokens=len(labels),
            context=scorer.context,
        )

    def sample(self, runtime: Runtime, scorer: "Scorer", electra: Electra | None = None) -> Sample:
        masked, decode = scorer.opening(runtime, 1), scorer.tokenizer.decode
        row = replaced_by(electra or electra_of(runtime), masked)
        columns = (
            row.inputs[0, :SHOWN_TOKENS],
            masked.targets[0],
            row.targets[0],
            runtime.predictions(row).argmax(1),
        )
        parts = []
        for shown, original, replaced, flagged in zip(*(column.tolist() for column in columns), strict=False):
            if replaced:
                verdict = "caught" if flagged else "missed"
                parts.append(noted(decode([shown]), f" for {decode([original]).strip()}: {verdict}"))
            else:
                parts.append(noted(decode([shown]), ": false alarm") if flagged else decode([shown]))
        return Sample("", "".join(parts).strip())

    def _answer(self, runtime: Runtime, prompt: str, options: Sampling) -> Iterator[str]:
        ids = framed(runtime, runtime.codec.encode(prompt))
        flags = runtime.predictions(Batch(ids, ids)).argmax(1).tolist()
        pieces = (runtime.codec.token_bytes[index] for index in ids[0].tolist())
        marked = (
            re.sub(rb"\S+", rb"[\g<0>]", text) if flag else text
            for text, flag in zip(pieces, flags, strict=True)
        )
        return iter([b"".join(marked).decode(errors="replace").strip()])


def replaced_by(electra: Electra, masked: Batch) -> Batch:
    """On the CPU, where every runtime takes its input."""
    return electra.replaced(masked.to(electra.device)).to(torch.device("cpu"))


def electra_of(runtime: Runtime) -> Electra:
    if not (isinstance(runtime, TorchRuntime) and isinstance(runtime.model, Electra)):
        raise UserError(
            "This file holds a discriminator and no generator to test it against. Score its folder."
        )
    return runtime.model


TASKS = [Replaced()]
