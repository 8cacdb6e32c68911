# MEAD's paired encoder-decoder at its default size, for GPUs and many pairs.
data:
  tokenizer: {kind: auto, vocab_size: 30000}
  context: 256
stages:
  - name: seq2seq
    model:
      kind: encoder_decoder
      layers: 8
      width: 512
      heads: 8
      ffn_width: 2048
      positions: {kind: shaw, k: 8}
      activation: gelu
      norm: layer
      norm_placement: normed_residual
      norm_eps: 1e-12
      bias: true
      dropout: 0.1
      attention_dropout: 0.1
    objective: seq2seq
    epochs: 32
    batch_size: 256
    optimizer: {kind: adamw, lr: 4e-4, betas: [0.9, 0.999], weight_decay: 0.01}
    schedule: {kind: cosine, warmup: 10000}
    validation: {every: 1 epoch}
checkpoint: {per_epoch: 10}
