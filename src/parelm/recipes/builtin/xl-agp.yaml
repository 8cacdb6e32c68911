# Train a Transformer-XL, then prune 80% of its layers' weights on the gradual schedule.
data:
  tokenizer: {kind: byte}
  context: 64
stages:
  - &training
    name: dense
    model: {kind: transformer_xl, layers: 3, width: 128, heads: 4, memory: 64, pre_norm: true}
    steps: 800
    batch_size: 16
    clip: 0.25
  - <<: *training
    name: pruned
    model: dense
    methods: [{kind: gradual_magnitude, sparsity: 0.8}]
    optimizer: {kind: muon, lr: 5e-3}
    steps: 500
