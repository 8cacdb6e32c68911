# FLOP's Transformer-XL baseline at its published size, for enwik8 and a GPU, pruned to 80% over epochs 1 to 10.
data:
  tokenizer: {kind: byte}
  context: 512
stages:
  - name: pruned
    model: {kind: transformer_xl, layers: 12, width: 512, heads: 8, ffn_width: 2048, memory: 512, dropout: 0.1}
    methods:
      - {kind: gradual_magnitude, sparsity: 0.8, initial_sparsity: 0.05, start: 1 epoch, end: 11 epochs, every: 1 epoch}
    epochs: 50
    batch_size: 22
    optimizer: {kind: adam, lr: 2.5e-4, betas: [0.9, 0.999], weight_decay: 0}
    schedule: {kind: cosine, warmup: 0}
    clip: 0.25
    validation: {every: 1 epoch, max_tokens: all}
report: {max_tokens: all}
