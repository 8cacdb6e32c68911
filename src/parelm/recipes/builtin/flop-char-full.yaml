# FLOP's SRU at its published size, for enwik8 and a GPU. Give its 90, 5 and 5 MB as train, valid and test.
data:
  tokenizer: {kind: byte}
  context: 256
stages:
  - &training
    name: dense
    model: {kind: sru, layers: 6, width: 3056, rank: 512, highway_bias: -3, dropout: 0.1, layer_norm: false}
    epochs: 100
    batch_size: 64
    optimizer: {kind: adam, lr: 2, betas: [0.9, 0.999], weight_decay: 1e-7}
    schedule: {kind: noam, warmup: 16000}
    clip: 0.3
    validation: {every: 1 epoch, max_tokens: all}
  - <<: *training
    name: gradual
    model: dense
    methods:
      - kind: gradual_gates
        sparsity: 0.9
        initial_sparsity: 0.05
        end: 30 epochs
        every: 1 epoch
        optimizer: {kind: adam, lr: 1e-3}
  - <<: *training
    name: hard-concrete
    model: dense
    methods:
      - kind: hard_concrete
        sparsity: 0.9
        end: 30 epochs
        fix: 100%
        floor: 0
        optimizer: {kind: adam, lr: 3}
        stiffness: 1
        multiplier_optimizer: {kind: adam, lr: 3}
        schedule: {kind: noam, warmup: 16000}
report: {max_tokens: all}
