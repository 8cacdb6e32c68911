# Fine-tune a small encoder, or the one that --model names, to find each predicate's semantic roles.
activation_checkpointing: auto
stages:
  - name: srl
    model: sentence-transformers/all-MiniLM-L6-v2
    head: role_tagger
    epochs: 6
    batch_size: 16
    optimizer: {groups: [{match: [head, marks], lr: 2e-3}]}
    validation: {every: 20%, max_tokens: 20000}
report: {max_tokens: 200000}
