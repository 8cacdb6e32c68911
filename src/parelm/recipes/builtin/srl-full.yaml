# AllenNLP's role tagger: 8 highway LSTM layers of alternating direction, from scratch.
data: {tokenizer: {kind: word, vocab_size: 50000, lowercase: true}, context: 512}
stages:
  - name: srl
    model: {kind: bilstm, layers: 8, units: 300, embedding_width: 100, alternating: true, highway: true, dropout: 0.1}
    head: {kind: role_tagger, pair_width: null}
    objective: {kind: tag, average: sentences}
    epochs: 500
    batch_size: 80
    optimizer: {kind: adadelta, momentum: 0.95, weight_decay: 0}
    schedule: {kind: constant, warmup: 0}
    validation: {every: 1 epochs, max_tokens: all, patience: 20}
report: {max_tokens: all}
