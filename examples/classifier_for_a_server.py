"""A classifier that is already loaded, for ONNX Runtime: python classifier_for_a_server.py TEXTS [MODEL] [MINUTES]"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import parelm

file, name, minutes = (*sys.argv[1:], None, None)[:3]
name = name or "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
model, tokenizer = (
    AutoModelForSequenceClassification.from_pretrained(name),
    AutoTokenizer.from_pretrained(name),
)
texts = [line for line in Path(file).read_text("utf-8").splitlines() if line.strip()]

run = parelm.shrink(
    model, tokenizer=tokenizer, data=texts, out="runs/classifier", minutes=float(minutes or 10)
)

# The server needs only the folder, and not parelm.
dist = run.folder / "dist"
session = onnxruntime.InferenceSession(dist / "onnx/model.onnx")
encoded = AutoTokenizer.from_pretrained(dist)(texts[:3], padding=True, truncation=True, return_tensors="np")
logits = session.run(
    ["logits"], {port.name: encoded[port.name].astype(np.int64) for port in session.get_inputs()}
)[0]
for text, best in zip(texts[:3], logits.argmax(1), strict=True):
    print(f"{model.config.id2label[best]}\t{text}")
