"""Train small language models, and pare them down to a file that is smaller, faster and measured.

The names in `__all__` are the public interface, and every later release keeps them working.
"""

import gc
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from parelm.api import (
        adapt,
        attach,
        chat,
        compare,
        distill,
        evaluate,
        export,
        generate,
        load,
        predict,
        prepare,
        shrink,
        stream,
        train,
    )
    from parelm.compression.attachment import Attachment
    from parelm.compression.base import Method, MethodConfig, MethodSetting, Phase
    from parelm.core.errors import RunError, UserError
    from parelm.core.trust import trust_remote_code
    from parelm.data.batch import Batch
    from parelm.data.readers.options import ReaderConfig
    from parelm.data.stores.prepared import Prepared
    from parelm.evaluation.chat_scores import ChatScores
    from parelm.evaluation.dialogue_scores import DialogueScores, ReplyScores
    from parelm.evaluation.labeled_scores import (
        CallScores,
        ClassScores,
        LabelSetScores,
        NumberScores,
        SpanScores,
        TreeScores,
    )
    from parelm.evaluation.perplexity import Scores
    from parelm.evaluation.retrieval_scores import RetrievalScores
    from parelm.evaluation.task_scores import DetectionScores, MaskedScores, TargetScores
    from parelm.exporters.registry import Export
    from parelm.models.base import LanguageModel, LinearHead, ModelConfig, Output
    from parelm.models.io.folder import Bundle
    from parelm.models.io.weights_file import load_weights, save_weights
    from parelm.objectives.base import Objective, ObjectiveConfig, ObjectiveSetting, Result, Term
    from parelm.planner.shrink import Plan
    from parelm.runner.run import Run
    from parelm.tasks.base import Prediction
    from parelm.tasks.comparison import Comparison
    from parelm.training.callbacks import Progress

__version__ = "0.10.0"

__all__ = [
    "Attachment",
    "Batch",
    "Bundle",
    "CallScores",
    "ChatScores",
    "ClassScores",
    "Comparison",
    "DetectionScores",
    "DialogueScores",
    "Export",
    "LabelSetScores",
    "LanguageModel",
    "LinearHead",
    "MaskedScores",
    "Method",
    "MethodConfig",
    "MethodSetting",
    "ModelConfig",
    "NumberScores",
    "Objective",
    "ObjectiveConfig",
    "ObjectiveSetting",
    "Output",
    "Phase",
    "Plan",
    "Prediction",
    "Prepared",
    "Progress",
    "ReaderConfig",
    "ReplyScores",
    "Result",
    "RetrievalScores",
    "Run",
    "RunError",
    "Scores",
    "SpanScores",
    "TargetScores",
    "Term",
    "TreeScores",
    "UserError",
    "adapt",
    "attach",
    "chat",
    "compare",
    "distill",
    "evaluate",
    "export",
    "generate",
    "load",
    "load_weights",
    "predict",
    "prepare",
    "save_weights",
    "shrink",
    "stream",
    "train",
    "trust_remote_code",
]

# Searched in order, and imported on first use, so that `import parelm` does not wait for PyTorch.
_HOMES = (
    "core.errors",
    "core.trust",
    "compression.base",
    "objectives.base",
    "models.base",
    "models.io.weights_file",
    "data.readers.options",
    "evaluation.task_scores",
    "evaluation.chat_scores",
    "training.callbacks",
    "api",
    "compression.attachment",
    "data.stores.prepared",
    "evaluation.dialogue_scores",
    "exporters.registry",
    "models.io.folder",
    "planner.shrink",
    "runner.run",
    "tasks.base",
    "tasks.comparison",
)


def _imported(home: str) -> Any:
    """Importing PyTorch makes many objects and no garbage, so looking for any wastes a tenth of the time."""
    collects = gc.isenabled()
    gc.disable()
    try:
        return importlib.import_module(f"parelm.{home}")
    finally:
        if collects:
            gc.enable()


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in _HOMES:
            if hasattr(module := _imported(home), name):
                return getattr(module, name)
    raise AttributeError(f"module 'parelm' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
