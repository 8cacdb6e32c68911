"""Runs a recipe in a child process that is sent SIGKILL at a chosen moment."""

import gc
import itertools
import multiprocessing
import os
import signal
import sys
import tempfile

import pytest

import parelm.api
from parelm.compression.calibration.block_checkpoints import BlockCheckpoints
from parelm.data.streams import Stream

from support import training


def forkserver():
    """It imports once what each child would."""
    context = multiprocessing.get_context("forkserver")
    ours = [name for name in sys.modules if name.startswith("parelm.")]
    context.set_forkserver_preload(
        [*ours, "torch._dynamo", "torch.distributed.fsdp", "transformers.models.gpt2.modeling_gpt2"]
    )
    return context


def _forked(work, *arguments):
    gc.freeze()  # A collection would touch, and so copy, every page of the parent's.
    work(*arguments)


def _train_until(moment, recipe, data, out):
    """A moment is a batch being drawn or a file being flushed, so kills land in steps and in saves."""
    moments = itertools.count(1)

    def fatal(function):
        def wrapper(*arguments):
            if next(moments) == moment:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments)

        return wrapper

    os.fsync = fatal(os.fsync)
    Stream.__next__ = fatal(Stream.__next__)
    parelm.api.train(recipe, data=data, out=out)


def export_until_compared(model, path, external_data=False):
    """Dies when the file is written, and still under its draft's name."""

    def fatal(*_, **__):
        if path.with_name(f".{path.name}.partial").exists():
            os.kill(os.getpid(), signal.SIGKILL)

    parelm.exporters.registry.compare_runtime = fatal
    if external_data:
        parelm.exporters.registry.onnx_writer()._MOST_IN_GRAPH = 0
    parelm.api.export(model, path, format="onnx")


def shrink_until_compared(check, source, scratch, options):
    """Dies at the check of that number, with a model from memory and its exports on the disk."""

    def fatal(*arguments, **keywords):
        if next(checks) == check:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments, **keywords)

    checks, real = itertools.count(), parelm.exporters.registry.compare_runtime
    parelm.exporters.registry.compare_runtime, tempfile.tempdir = fatal, str(scratch)
    parelm.api.shrink(parelm.api.load(source), **options)


def interrupted(before_part, *arguments, **keywords):
    """Runs the stages in this process, as far as the saving of that part of a quantization."""
    real, saves = BlockCheckpoints.save, iter(range(99))

    def save(self, streams):
        if next(saves) == before_part:
            raise KeyboardInterrupt
        real(self, streams)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BlockCheckpoints, "save", save)
        with pytest.raises(KeyboardInterrupt):
            training.stages_only(*arguments, **keywords)


def survives(work, *arguments):
    child = forkserver().Process(target=_forked, args=(work, *arguments))
    child.start()
    child.join()
    assert child.exitcode in (0, -signal.SIGKILL)
    return child.exitcode == 0


def train_until(moment, recipe, data, out):
    """Whether the run finished before the moment came."""
    return survives(_train_until, moment, recipe, data, out)
