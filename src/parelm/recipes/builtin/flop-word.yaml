# FLOP on words: while an SRU trains, hard concrete gates choose what to prune from it and its adaptive vocabulary.
data:
  tokenizer: {kind: word}
  context: 64
stages:
  - name: hard-concrete
    model:
      kind: sru
      layers: 3
      width: 256
      rank: 128
      cutoffs: [2000, 10000]
      cluster_widths: [192, 64, 16]
      tie_projections: true
      dropout: 0.05
    methods: [{kind: hard_concrete, sparsity: 0.6}]
    epochs: 1.75
    batch_size: 32
    clip: 0.3
