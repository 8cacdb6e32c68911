# Fine-tune a small cross-encoder, or the one that --model names, on queries and their passages.
activation_checkpointing: auto
stages:
  - name: rerank
    model: cross-encoder/ms-marco-MiniLM-L6-v2
    head: reranker
    epochs: 1
    batch_size: 16
    optimizer: {lr: 2e-5}
    validation: {every: 25%, max_tokens: 30000}
report: {max_tokens: 200000}
