"""SmolLM2-135M as ONNX in 87 MB, against the 4-bit file of ONNX Runtime's own model builder.

The builder is not a dependency: pip install onnxruntime-genai onnx_ir
"""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import parelm
from parelm.core.files import size_on_disk
from parelm.evaluation.speed import measure_speeds
from parelm.runtimes.onnx import OnnxRuntime

from targets import arguments, at_least, at_most, finish, rows_of, timed

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
KV_HEADS, HEAD_SIZE = 3, 64


class BuilderRuntime(OnnxRuntime):
    """The builder's file, fed as ours is, with the tokenizer of ours."""

    def __init__(self, folder: Path, ours: OnnxRuntime) -> None:
        vars(self).update(vars(ours))
        self._session = onnxruntime.InferenceSession(
            folder / "model.onnx", ours._session.get_session_options()
        )
        names = [
            graph_input.name
            for graph_input in self._session.get_inputs()
            if graph_input.name.startswith("past")
        ]
        self._empty = {name: np.zeros((1, KV_HEADS, 0, HEAD_SIZE), np.float32) for name in names}
        self._outputs = ["logits", *(name.replace("past_key_values", "present") for name in names)]

    def _run(self, ids: Sequence[int], state: dict, kept: int) -> tuple[torch.Tensor, dict]:
        length = next(iter(state.values())).shape[2] + len(ids)
        inputs = {"input_ids": np.array([ids], np.int64), "attention_mask": np.ones((1, length), np.int64)}
        logits, *present = self._session.run(self._outputs, inputs | state)
        return torch.from_numpy(logits[0, -kept:]), dict(zip(self._empty, present, strict=True))


def built(folder: Path) -> Path:
    if not (folder / "model.onnx").exists():
        command = [
            sys.executable,
            "-m",
            "onnxruntime_genai.models.builder",
            "-m",
            SMOLLM,
            "-p",
            "int4",
            "-e",
            "cpu",
        ]
        options = [
            "shared_embeddings=true",
            "op_types_to_quantize=MatMul/Gather",
            "accuracy_level=4",
            "hf_token=false",
        ]
        places = ["-o", folder, "-c", folder.with_name("downloads")]
        subprocess.run([*command, *places, "--extra_options", *options], check=True, capture_output=True)
    return folder


def main() -> None:
    args = arguments(__doc__, "onnx", ["smollm-87"])
    peer, text = built(args.out / "builder"), args.data / "wikitext-2-raw"
    with timed():
        run = parelm.shrink(
            SMOLLM, data=text / "valid.txt", size="87MB", format="onnx", minutes=7, out=args.out / "shrunk"
        )
    rows_of(run)
    file = run.folder / "model.onnx"
    scores = parelm.evaluate(file, text / "test.txt", context=512, max_tokens=4096, separate_windows=True)
    runtime = OnnxRuntime(file)
    ours, theirs = measure_speeds([runtime, BuilderRuntime(peer, runtime)], rounds=11)
    size = sum(map(size_on_disk, peer.glob("model.onnx*")))
    print(
        f"Decoding: {ours.decode.median:.0f} tokens/s; the builder's {size / 1e6:.1f} MB, {theirs.decode.median:.0f}"
    )
    finish(
        at_most("MB", size_on_disk(file) / 1e6, 87),
        at_most("perplexity", scores.perplexity, 23.5),
        at_least("decoding, relative to the builder's file", ours.decode.median / theirs.decode.median, 0.9),
    )


if __name__ == "__main__":
    main()
