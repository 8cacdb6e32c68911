"""A chat model for Ollama, with no data: python chat_for_ollama.py [MODEL] [MINUTES]"""

import sys

import parelm

model, minutes = (*sys.argv[1:], None, None)[:2]
run = parelm.shrink(
    model or "HuggingFaceTB/SmolLM2-135M-Instruct", out="runs/chat", minutes=float(minutes or 10)
)
print(f"ollama create small-chat -f {run.folder / 'dist/Modelfile'} && ollama run small-chat")
