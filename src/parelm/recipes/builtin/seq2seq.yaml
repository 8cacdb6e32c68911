# Train an encoder-decoder on pairs, such as translations, or fine-tune the T5 that --model names.
data:
  tokenizer: {kind: auto, vocab_size: 4096}
  context: 128
stages:
  - name: seq2seq
    model: {kind: encoder_decoder, layers: 3, width: 128, heads: 4, dropout: 0.1}
    objective: {kind: seq2seq, label_smoothing: 0.1}
    epochs: 10
    batch_size: 96
    validation: {every: 10%}
