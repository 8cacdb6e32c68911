# Fine-tune a small encoder, or the one that --model names, on texts with any number of labels each.
activation_checkpointing: auto
stages:
  - name: multi-label
    model: sentence-transformers/all-MiniLM-L6-v2
    head: multi_label
    epochs: 4
    batch_size: 32
    optimizer: {groups: [{match: head, lr: 2e-3}]}
    validation: {every: 25%, max_tokens: 30000}
report: {max_tokens: 200000}
