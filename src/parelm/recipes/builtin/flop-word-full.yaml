# FLOP's SRU at its published size, for WikiText-103 and a GPU, cut by 80% on the gradual schedule.
data:
  tokenizer: {kind: word}
  context: 256
stages:
  - name: gradual
    model:
      kind: sru
      layers: 12
      width: 2048
      rank: 512
      layer_norm: true
      dropout: 0.1
      cutoffs: [10000, 20000, 40000, 60000, 100000]
      cluster_widths: [1024, 1024, 256, 256, 64, 64]
      tie_projections: true
    methods:
      - kind: gradual_gates
        sparsity: 0.8
        initial_sparsity: 0.05
        start: 1 epoch
        end: 30 epochs
        every: 1 epoch
        optimizer: {kind: adam, lr: 2}
        schedule: {kind: noam, warmup: 4000}
    epochs: 100
    batch_size: 32
    accumulation: 2
    optimizer: {kind: adamw, lr: 2, betas: [0.9, 0.999], weight_decay: 0.01}
    schedule: {kind: noam, warmup: 4000}
    clip: 0.3
    validation: {every: 1 epoch, max_tokens: all}
report: {max_tokens: all}
