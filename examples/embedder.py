"""A smaller embedder, and how near it stays to the original: python embedder.py TEXTS [MODEL] [MINUTES]"""

import sys
from pathlib import Path

import parelm

file, model, minutes = (*sys.argv[1:], None, None)[:3]
model = model or "sentence-transformers/all-MiniLM-L6-v2"
texts = [line for line in Path(file).read_text("utf-8").splitlines() if line.strip()]
held_out = max(8, len(texts) // 10)

run = parelm.shrink(model, data=texts[held_out:], out="runs/embedder", minutes=float(minutes or 10))

original, small = parelm.compare(model, run.folder / "dist/onnx/model.onnx", data=texts[:held_out]).models
print(
    f"{original['bytes'] / small['bytes']:.1f} times smaller, with a cosine of {small['closeness']['cosine']:.3f}"
)
