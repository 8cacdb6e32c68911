"""all-MiniLM-L6-v2 as a 15 MB GGUF file, in llama-server and Ollama, beside llama.cpp's own files of about that size.

`llama-server`, `llama-quantize` and `ollama` must be on the PATH, and LLAMA_CPP must name llama.cpp's source folder.
Each file is scored by its mean cosine to sentence-transformers' vectors, on texts that `shrink` was not given.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from encoders import english_sentences, xquad
from huggingface_hub import snapshot_download
from sentence_transformers import SentenceTransformer

import parelm

from targets import arguments, at_least, at_most, finish, timed

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import servers

MODEL, MEGABYTES = "sentence-transformers/all-MiniLM-L6-v2", 15
# For each type whose blocks divide a width of 384, the embedding's type that brings the file near that size.
PEERS = {"Q4_0": "q4_0", "IQ4_NL": "iq4_nl", "Q4_1": "q4_1", "Q5_0": "iq4_nl"}
TEXTS_OF_EACH = 150


def peers_files(folder: Path) -> dict[str, Path]:
    """By default the embedding would get 8 bits, which takes 20 MB."""
    source = snapshot_download(MODEL, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])
    converter, f16 = Path(os.environ["LLAMA_CPP"], "convert_hf_to_gguf.py"), folder / "f16.gguf"
    files = {name: folder / f"{name}.gguf" for name in PEERS}
    commands = [
        [sys.executable, converter, source, "--outtype", "f16", "--outfile", f16],
        *(
            ["llama-quantize", "--pure", "--token-embedding-type", PEERS[name], f16, file, name]
            for name, file in files.items()
        ),
    ]
    for command in commands:
        subprocess.run(command, check=True, capture_output=True)
    return files


def in_llama_cpp(file: Path, texts: list[str]) -> np.ndarray:
    with servers.llama_server(file, "--embeddings", "--parallel", 1) as url:
        answers = [servers.post(f"{url}/embeddings", {"input": text}) for text in texts]
    return np.array([answer["data"][0]["embedding"] for answer in answers])


def in_ollama(ollama: servers.Ollama, name: str, modelfile: Path, texts: list[str]) -> np.ndarray:
    ollama.create(name, modelfile)
    request = {"model": name, "options": {"num_thread": 1}}
    answers = [servers.post(f"{ollama.url}/api/embed", request | {"input": text}) for text in texts]
    return np.array([answer["embeddings"][0] for answer in answers])


def main() -> None:
    args = arguments(__doc__, "gguf-embedder")
    if "LLAMA_CPP" not in os.environ:
        raise SystemExit(__doc__)
    (passages, questions), sentences = xquad(args.data), english_sentences(args.data)[1]
    kinds = [question for question, _ in questions], sentences
    texts = [text for kind in kinds for text in kind[:: len(kind) // TEXTS_OF_EACH][:TEXTS_OF_EACH]]
    wanted = SentenceTransformer(MODEL).encode(texts, normalize_embeddings=True)
    with timed():
        run = parelm.shrink(MODEL, data=passages, size=f"{MEGABYTES}MB", format="gguf", out=args.out / "run")
    files = {"parelm": run.folder / "dist/model.gguf"} | peers_files(args.out)
    cosines: dict[str, dict[str, float]] = {"llama.cpp": {}, "Ollama": {}}
    with servers.ollama(args.out.absolute() / "ollama") as ollama:
        for name, file in files.items():
            modelfile = file.with_name("Modelfile")
            if name in PEERS:
                modelfile.write_text(f"FROM ./{file.name}\n", "utf-8")
            found = {
                "llama.cpp": in_llama_cpp(file, texts),
                "Ollama": in_ollama(ollama, name, modelfile, texts),
            }
            for server, vectors in found.items():
                cosines[server][name] = cosine = float((vectors * wanted).sum(1).mean())
                print(f"{name}, {file.stat().st_size / 1e6:.1f} MB, in {server}: {cosine:.4f}", flush=True)
    verdicts = [at_most("MB", files["parelm"].stat().st_size / 1e6, MEGABYTES)]
    for server, of_file in cosines.items():
        best = round(max(of_file[name] for name in PEERS), 4)
        verdicts.append(at_least(f"mean cosine in {server}", of_file["parelm"], 0.99))
        verdicts.append(at_least("the same, against llama.cpp's best file", of_file["parelm"], best))
    finish(*verdicts)


if __name__ == "__main__":
    main()
