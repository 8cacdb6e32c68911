# Fine-tune a small encoder, or the one that --model names, on texts with a label each.
activation_checkpointing: auto
stages:
  - name: classify
    model: sentence-transformers/all-MiniLM-L6-v2
    head: classifier
    objective: {kind: classify, label_smoothing: 0.1}
    epochs: 4
    batch_size: 32
    optimizer: {groups: [{match: head, lr: 1e-2}]}
    validation: {every: 25%, max_tokens: 20000}
report: {max_tokens: 200000}
