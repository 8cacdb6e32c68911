"""How much memory a model takes to run. Each is measured in a process of its own, which holds no other."""

import importlib
import subprocess
import sys

import psutil

from parelm.core.devices import choose_device, peak_memory_bytes
from parelm.core.errors import RunError
from parelm.evaluation.speed import measure_speeds
from parelm.models.hf import quiet_transformers
from parelm.runtimes.opening import exported_file, open_runtime


def running_memory_bytes(source: str, device: str) -> int:
    """How much a process grows by loading the model and timing one round, libraries aside."""
    child = subprocess.run([sys.executable, "-m", __name__, source, device], capture_output=True, check=False)
    if child.returncode:
        raise RunError(
            f"Measuring the memory of {source} failed: {child.stderr.decode(errors='replace')[-500:]}"
        )
    return int(child.stdout)


def _measure(source: str, device: str) -> int:
    path = exported_file(source)
    if path is None:
        _ = quiet_transformers().PreTrainedModel
    else:
        importlib.import_module("llama_cpp" if path.suffix.lower() == ".gguf" else "onnxruntime")
    process = psutil.Process()
    before = process.memory_info().rss
    runtime = open_runtime(source, device)
    measure_speeds([runtime], rounds=1, decode_tokens=4)
    on_device = 0 if (chosen := choose_device(device)).type == "cpu" else peak_memory_bytes(chosen)
    return max(0, process.memory_info().rss - before) + on_device


if __name__ == "__main__":
    print(_measure(*sys.argv[1:]))
