"""The demo: `compress`, scaled down, on the reference text that ships with Python."""

DEMO_OVERRIDES = {
    "data.tokenizer.vocab_size": 1024,
    "data.context": 128,
    "teacher.model": {"kind": "transformer", "layers": 4, "width": 128, "heads": 4, "dropout": 0.1},
    "teacher.steps": 400,
    "student.model": {"kind": "transformer", "layers": 2, "width": 96, "heads": 3},
    "student.steps": 400,
    "prune.steps": 80,
    "quantize.steps": 40,
    "batch_size": 8,
    "export": ["onnx", "gguf"],
}
