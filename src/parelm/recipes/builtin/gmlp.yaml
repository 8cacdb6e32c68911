# The same with gMLP blocks, which have no attention.
data:
  tokenizer: {kind: auto, vocab_size: 4096}
  context: 64
stages:
  - name: gmlp
    model: {kind: encoder, block: gmlp, toeplitz: true, layers: 6, width: 128, bias: true}
    objective: masked
    steps: 1500
    batch_size: 32
