"""Builds a trainer by hand, for tests that look inside a step, and trains recipes with no report."""

from contextlib import ExitStack

import numpy as np
import torch

from parelm.compression.base import MethodSetting
from parelm.compression.stack import start_methods
from parelm.core.group import ALONE
from parelm.data.collate import in_reading_order
from parelm.data.streams import STREAMS
from parelm.objectives.cross_entropy import Labels
from parelm.recipes.loading import load_recipe
from parelm.runner import run as runner
from parelm.runner.command import Command
from parelm.runner.run_folder import RunFolder
from parelm.training.config import TrainingConfig
from parelm.training.loop import Trainer
from parelm.training.precision import Precision

CPU = torch.device("cpu")


def trainer(model, objective=None, precision="fp32", **settings):
    config = TrainingConfig(**{"steps": 10, "batch_size": 4} | settings)
    ids = np.random.default_rng(0).integers(1, 4, size=2000).cumsum() % model.vocab_size
    stream = STREAMS[config.sampling or "windows"](ids, 12, config.batch_size, seed=0)
    clock = config.clock(stream.batches_per_epoch)
    methods = start_methods(
        model,
        config.methods,
        MethodSetting(
            clock, lambda: in_reading_order(ids[:100], 12), lambda tokens: in_reading_order(ids[:tokens], 100)
        ),
    )
    return Trainer(
        config, model, objective or Labels(), methods, stream, clock, Precision(precision, CPU), False
    )


def compress(model, *methods, steps=6):
    """Train with the methods, and finalize."""
    loop = trainer(model, methods=list(methods), steps=steps)
    for _ in loop.steps():
        pass
    loop.methods.finalize()
    return model.eval()


def gradients(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def stages_only(recipe, data, out):
    """The last stage's model folder. A tiny run's report takes longer than its stages."""
    recipe, folder = load_recipe(recipe, [("data.path", str(data))]), RunFolder(out)
    with ExitStack() as held:
        runner.train_stages(runner._begin(recipe, folder, 1, held, Command()), ALONE, recipe)
    return folder.stage(recipe.stages[-1].name)
