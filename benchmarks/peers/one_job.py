"""What a user would write in place of one of parelm's commands: `one_job.py JOB ARGUMENT...`.

Each job imports only what it needs, since start-up is timed too.
"""

import sys
from pathlib import Path

TOKENS, CONTEXT = 64, 512


def llama(file: str, **options: object):
    import llama_cpp

    return llama_cpp.Llama(file, n_ctx=CONTEXT, n_threads=1, n_threads_batch=1, verbose=False, **options)


def pretrained(folder: str):
    import torch
    import transformers

    torch.set_grad_enabled(False)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def generate_gguf(file: str, prompt: str) -> None:
    print(llama(file)(prompt, max_tokens=TOKENS, temperature=0)["choices"][0]["text"])


def chat_gguf(file: str, prompt: str) -> None:
    messages = [{"role": "user", "content": prompt}]
    print(llama(file).create_chat_completion(messages, max_tokens=TOKENS, temperature=0)["choices"])


def answer_gguf(file: str, prompts: str) -> None:
    model = llama(file)
    for prompt in Path(prompts).read_text("utf-8").splitlines():
        messages = [{"role": "user", "content": prompt}]
        print(model.create_chat_completion(messages, max_tokens=16, temperature=0)["choices"])


def generate(folder: str, prompt: str) -> None:
    model, tokenizer = pretrained(folder)
    ids = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=TOKENS, do_sample=False)
    print(tokenizer.decode(ids[0]))


def score(folder: str, text: str, tokens: str) -> None:
    model, tokenizer = pretrained(folder)
    ids = tokenizer(Path(text).read_text("utf-8")[: 8 * int(tokens)], return_tensors="pt").input_ids
    windows = ids[:, : int(tokens)].split(CONTEXT, 1)
    print(sum(model(window, labels=window).loss for window in windows) / len(windows))


def classify(dist: str, texts: str) -> None:
    """In batches of like lengths."""
    import onnxruntime
    import tokenizers

    (options := onnxruntime.SessionOptions()).intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(f"{dist}/onnx/model.onnx", options)
    tokenizer = tokenizers.Tokenizer.from_file(f"{dist}/tokenizer.json")
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    lines = sorted(Path(texts).read_text("utf-8").splitlines(), key=len)
    for start in range(0, len(lines), 32):
        rows = tokenizer.encode_batch(lines[start : start + 32])
        inputs = {
            port.name: [getattr(row, fields[port.name]) for row in rows] for port in session.get_inputs()
        }
        print(session.run(None, inputs)[0].argmax(1))


def tokenize(folder: str, text: str) -> None:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    lines = Path(text).read_text("utf-8").splitlines(keepends=True)
    for start in range(0, len(lines), 2000):
        tokenizer.encode_batch_fast(lines[start : start + 2000], add_special_tokens=False)


def list_tensors(folder: str) -> None:
    """With each one's share of zeros, as `inspect` gives it."""
    import safetensors

    with safetensors.safe_open(f"{folder}/model.safetensors", "pt") as file:
        for name in file.keys():  # noqa: SIM118
            tensor = file.get_tensor(name)
            print(name, tensor.shape, 1 - tensor.count_nonzero() / tensor.numel())


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
