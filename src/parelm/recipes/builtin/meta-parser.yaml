# Meta-train a dependency parser on a folder of treebanks, one to a subfolder, to adapt to a language from 20 sentences.
data:
  tasks: true
  tokenizer: word
  inputs: {words: tags}  # Parts of speech are all that unrelated languages share.
stages:
  - name: pooled
    model: {kind: bilstm, layers: 2, units: 128, embedding_width: 64, dropout: 0.1}
    head: parser
    steps: 2500
    batch_size: 16
    validation: {every: 25%, max_tokens: 10000}
  - name: episodes
    meta: {kind: reptile, tasks: 2, batches: 11, inner: {kind: adam, lr: 3e-3}, adaptation_steps: 10}
    steps: 150
    batch_size: 8
    optimizer: {kind: adamw, lr: 1e-3}
    # It is trained for what it does once adapted, which validation does not see.
    validation: {every: 50%, max_tokens: 10000, keep_best: false}
report: {max_tokens: 50000}
