# Train a Transformer-XL, and meanwhile prune 80% of its layers' weights on the gradual schedule.
data:
  tokenizer: {kind: byte}
  context: 64
stages:
  - name: pruned
    model: {kind: transformer_xl, layers: 3, width: 128, heads: 4, memory: 64, pre_norm: true}
    methods: [{kind: gradual_magnitude, sparsity: 0.8, start: 10%, end: 60%}]
    steps: 1300
    batch_size: 16
    clip: 0.25
