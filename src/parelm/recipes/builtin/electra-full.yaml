# MEAD's ELECTRA at its default size, for GPUs and a large corpus.
data:
  tokenizer: {kind: auto, vocab_size: 30000}
  context: 256
stages:
  - name: electra
    model:
      kind: electra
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
      share_embeddings: false
      generator:
        layers: 8
        width: 256
        heads: 8
        ffn_width: 1024
        positions: {kind: shaw, k: 8}
        activation: gelu
        norm: layer
        norm_placement: normed_residual
        norm_eps: 1e-12
        bias: true
        dropout: 0.1
        attention_dropout: 0.1
    objective: electra
    epochs: 32
    batch_size: 256
    optimizer: {kind: adam, lr: 4e-4, betas: [0.9, 0.999], weight_decay: 0}
    schedule: {kind: cosine, warmup: 10000}
    validation: {every: 1 epoch}
checkpoint: {per_epoch: 100}
