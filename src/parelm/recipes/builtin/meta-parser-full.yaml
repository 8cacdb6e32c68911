# The delexicalized parser of maml-parsing, with its bottleneck and adversary.
data:
  tasks: true
  tokenizer: word
  inputs: {words: tags}
  context: 512
stages:
  - name: episodes
    model: {kind: bilstm, layers: 3, units: 100, embedding_width: 100, dropout: 0.3}
    head: {kind: parser, bottleneck: {width: 256, samples: 5, beta: 0.1}}
    meta:
      kind: maml
      tasks: 10
      batches: 2
      inner: {kind: adam, lr: 3e-4}
      adversary: {weight: 0.1, batches: 2, every: 1, clip: 5}
    epochs: 50
    batch_size: 16
    optimizer: {kind: adamw, lr: 3e-4, betas: [0.9, 0.9], weight_decay: 0.01}
    clip: 5
    validation: {every: 1 epochs, max_tokens: all}
report: {max_tokens: all}
