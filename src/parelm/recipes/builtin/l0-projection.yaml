# Train a Transformer while its weights are projected onto ever fewer, down to the largest tenth.
data:
  tokenizer: {kind: auto, vocab_size: 1024}
  context: 128
stages:
  - name: projected
    model: {kind: transformer, layers: 3, width: 128, heads: 4}
    methods: [{kind: l0_projection, sparsity: 0.9}]
    steps: 1000
    batch_size: 16
