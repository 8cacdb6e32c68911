# MEAD's gMLP at its default size, for GPUs and a large corpus.
data:
  tokenizer: {kind: auto, vocab_size: 30000}
  context: 256
stages:
  - name: gmlp
    model:
      kind: encoder
      block: gmlp
      layers: 8
      width: 512
      ffn_width: 2048
      norm: layer
      norm_eps: 1e-12
      bias: true
      dropout: 0.1
    objective: masked
    epochs: 32
    batch_size: 256
    optimizer: {kind: adamw, lr: 4e-4, betas: [0.9, 0.999], weight_decay: 0.01}
    schedule: {kind: cosine, warmup: 10000}
    validation: {every: 1 epoch}
checkpoint: {per_epoch: 10}
