"""The functions of the Python interface. The command line is a thin layer over them."""

from parelm.api.distilling import distill
from parelm.api.measuring import compare, evaluate
from parelm.api.training import adapt, attach, prepare, shrink, train
from parelm.api.using import chat, export, generate, load, predict, stream

__all__ = [
    "adapt",
    "attach",
    "chat",
    "compare",
    "distill",
    "evaluate",
    "export",
    "generate",
    "load",
    "predict",
    "prepare",
    "shrink",
    "stream",
    "train",
]
