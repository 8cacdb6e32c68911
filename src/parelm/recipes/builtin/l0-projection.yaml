# Train a Transformer, then train on with its weights projected onto the largest tenth after each step.
data:
  tokenizer: {kind: auto, vocab_size: 1024}
  context: 128
stages:
  - name: dense
    model: {kind: transformer, layers: 3, width: 128, heads: 4}
    epochs: 1
  - name: projected
    methods: [{kind: l0_projection, sparsity: 0.9, start: 0}]
    optimizer: {kind: muon, lr: 5e-3}
    epochs: 1
