# FLOP on words: hard concrete gates choose what to cut from an SRU and from its adaptive vocabulary.
data:
  tokenizer: {kind: word}
  context: 64
stages:
  - &training
    name: dense
    model:
      kind: sru
      layers: 3
      width: 256
      rank: 128
      cutoffs: [2000, 10000]
      cluster_widths: [192, 64, 16]
      tie_projections: true
      dropout: 0.05
    epochs: 1
    batch_size: 32
    clip: 0.3
  - <<: *training
    name: hard-concrete
    model: dense
    methods: [{kind: hard_concrete, sparsity: 0.6, end: 40%, initial_drop: 0.1}]
    optimizer: {kind: muon, lr: 3e-3}
    epochs: 0.75
