# Pretrain an encoder to catch the tokens that a small generator has replaced.
data:
  tokenizer: {kind: auto, vocab_size: 4096}
  context: 64
stages:
  - name: electra
    model: {kind: electra, layers: 3, width: 128, heads: 4}
    objective: electra
    masking: {rate: 30%}
    steps: 1500
    batch_size: 32
    optimizer: {lr: 0.003, groups: {match: generator, lr: 0.015}}
