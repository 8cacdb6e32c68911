# Two CPU workers that update one causal model without locks. Each takes its share of batch_size.
parallel: {kind: hogwild, processes: 2}
data:
  tokenizer: {kind: auto, vocab_size: 4096}
  context: 128
stages:
  - name: lm
    model: {kind: transformer, layers: 3, width: 128, heads: 4}
    epochs: 1
    batch_size: 32
