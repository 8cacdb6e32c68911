# FLOP on bytes: while a factorized SRU trains, gates prune 70% of it, which leaves smaller dense matrices.
data:
  tokenizer: {kind: byte}
  context: 64
stages:
  - name: gradual
    model: {kind: sru, layers: 2, width: 1024, rank: 640, dropout: 0.1}
    methods: [{kind: gradual_gates, sparsity: 0.7, start: 10%, end: 60%}]
    epochs: 2.75
    batch_size: 32
    clip: 0.3
