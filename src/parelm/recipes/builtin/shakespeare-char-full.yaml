# A character model of 0.8M parameters, the size of nanoGPT's CPU example.
data:
  tokenizer: {kind: char}
  context: 64
  hold_out: 10%
stages:
  - name: lm
    model: {kind: transformer, layers: 4, width: 128, heads: 4, ffn_width: 320}
    steps: 1000
    batch_size: 12
report: {max_tokens: all}
