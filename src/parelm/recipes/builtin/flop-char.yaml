# FLOP on bytes: train a factorized SRU, then cut 70% of it with each kind of gate, into smaller dense matrices.
data:
  tokenizer: {kind: byte}
  context: 64
stages:
  - &training
    name: dense
    model: {kind: sru, layers: 2, width: 1024, rank: 640, dropout: 0.1}
    epochs: 2
    batch_size: 32
    clip: 0.3
  - <<: *training
    name: gradual
    model: dense
    methods: [{kind: gradual_gates, sparsity: 0.7, initial_sparsity: 0.05, end: 50%}]
    optimizer: {kind: muon, lr: 2e-3}
    epochs: 1.5
  - <<: *training
    name: hard-concrete
    model: dense
    methods: [{kind: hard_concrete, sparsity: 0.7, end: 40%, initial_drop: 0.1}]
    optimizer: {kind: muon, lr: 2e-3}
    epochs: 1.5
