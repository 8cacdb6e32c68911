# Fine-tune a small embedder, or the one that --model names, on queries and their passages.
activation_checkpointing: auto
stages:
  - name: embed
    model: sentence-transformers/all-MiniLM-L6-v2
    head: embedder
    epochs: 1
    batch_size: 32
    optimizer: {lr: 2e-5}
    validation: {every: 25%, max_tokens: 30000}
report: {max_tokens: 200000}
