# Fine-tune a small encoder, or the one that --model names, to find spans such as names, from BIO tags.
activation_checkpointing: auto
stages:
  - name: tag
    model: sentence-transformers/all-MiniLM-L6-v2
    head: tagger
    epochs: 4
    batch_size: 16
    optimizer: {groups: [{match: head, lr: 2e-3}]}
    validation: {every: 25%, max_tokens: 30000}
report: {max_tokens: 200000}
