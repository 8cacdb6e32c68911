# Pretrain a small Transformer on your text, or fine-tune the one that --model names.
data:
  tokenizer: {kind: auto, vocab_size: 4096}
  context: 256
stages:
  - name: lm
    model: {kind: transformer, layers: 4, width: 192, heads: 4}
    epochs: 2
    batch_size: 8
