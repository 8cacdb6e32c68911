# Pretrain a small encoder by masking, or go on training the BERT that --model names.
data:
  tokenizer: {kind: auto, vocab_size: 4096}
  context: 64
stages:
  - name: mlm
    model: {kind: encoder, layers: 4, width: 128, heads: 4}
    objective: masked
    steps: 1500
    batch_size: 32
