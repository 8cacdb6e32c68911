"""Processes that stay up between tests, and a run that reports on each of its steps."""

import gc
import os
import pickle
import shutil
import signal
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import torch
from torch import distributed as dist

from parelm.core.group import ALONE, Group
from parelm.core.sharding import whole
from parelm.core.trees import snapshot
from parelm.models.record import record_of
from parelm.recipes.loading import load_recipe
from parelm.runner import run as runner
from parelm.runner.command import Command
from parelm.runner.run_folder import RunFolder
from parelm.training.distributed.launching import _connected, _sharing_this_machine
from parelm.training.loop import Trainer

from support.killing import forkserver

_SECONDS = 120  # After which a test that hangs fails.


def _serve(rank, size, store, pipe):
    gc.freeze()
    # To import a test's module by the name that pytest gave it.
    sys.path.insert(0, str(Path(__file__).parents[2]))
    with (
        _sharing_this_machine(1),
        _connected("gloo", Group(rank, size, rank, size), dist.FileStore(store, size)) as group,
    ):
        while (task := pipe.recv()) is not None:
            try:
                result = task[0](group, *task[1:])
            except (Exception, KeyboardInterrupt) as error:
                result = error
            pipe.send_bytes(pickle.dumps(result))


class Ranks:
    def __init__(self, folder, size=2):
        self._size = size
        self._folder, self._children, self._starts = folder, [], 0

    def _start(self):
        context = forkserver()
        self._starts += 1
        for rank in range(self._size):
            ours, theirs = context.Pipe()
            child = context.Process(
                target=_serve,
                args=(rank, self._size, str(self._folder / str(self._starts)), theirs),
                daemon=True,
            )
            child.start()
            self._children.append((child, ours))

    def __call__(self, function, *arguments):
        """Each rank's result of `function(group, *arguments)`. An error must come from both alike."""
        if not self._children:
            self._start()
        results = []
        for _, pipe in self._children:
            pipe.send((function, *arguments))
        for _, pipe in self._children:
            waits = 5 if results and isinstance(results[0], BaseException) else _SECONDS
            results.append(pipe.recv() if pipe.poll(waits) else TimeoutError())
        errors = [result for result in results if isinstance(result, BaseException)]
        if errors:
            if (
                len(errors) < self._size
                or len(set(map(type, errors))) > 1
                or isinstance(errors[0], TimeoutError)
            ):
                self.close()
                raise AssertionError(f"The ranks did not fail alike: {errors!r}")
            raise errors[0]
        return results

    def close(self):
        for child, _ in self._children:
            child.kill()
            child.join()
        self._children.clear()


def watched_run(group, recipe, data, out, stop_after=None, base_from=None):
    """Trains, with no report. For each step of the last stage: the loss, gradients, weights and masks.

    `base_from` is a run whose first stage to take, so that the second starts from the very same weights.
    """
    recipe, history, steps = load_recipe(recipe, [("data.path", str(data))]), [], Trainer.steps

    def everything(trainer, part):
        parameters = {
            name: parameter
            for owner, found in trainer.groups.items()
            for name, parameter in ((f"{owner}/{key}", value) for key, value in found.parameters.items())
        }
        return {
            name: whole(part(parameter).detach()).clone()
            for name, parameter in parameters.items()
            if part(parameter) is not None
        }

    def watched(trainer):
        history.clear()
        gradients, mask_gradients = {}, trainer.methods.mask_gradients

        def note():
            gradients["last"] = everything(trainer, lambda parameter: parameter.grad)
            mask_gradients()

        trainer.methods.mask_gradients = note
        for step in steps(trainer):
            history.append(
                {
                    "loss": float(step.values["loss"]),
                    "gradients": gradients["last"],
                    "weights": everything(trainer, lambda parameter: parameter)
                    | snapshot(dict(trainer.model.named_buffers())),
                    "masks": snapshot(record_of(trainer.model).masks),
                }
            )
            if trainer.clock.step == stop_after and group.rank == group.size - 1:
                os.kill(os.getpid(), signal.SIGTERM)
            yield step

    folder = RunFolder(out)
    with ExitStack() as held, patch.object(Trainer, "steps", watched):
        job = group.on_rank_zero(lambda: runner._begin(recipe, folder, group.size, held, Command()))
        if base_from is not None and group.is_rank_zero:
            shutil.copytree(base_from / "stages/base", out / "stages/base")
            job.stages.remove(0)
        runner.train_stages(job, group, recipe)
    return history


def alone(*arguments):
    return watched_run(ALONE, *arguments)


def close(first, second, tolerance=1e-5):
    """Relative to the largest value, where that is above 1."""
    return first.keys() == second.keys() and all(
        torch.allclose(tensor, second[name], rtol=0, atol=tolerance * max(1.0, float(tensor.abs().max())))
        for name, tensor in first.items()
    )
