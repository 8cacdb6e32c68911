# A character model in seconds. For so short a run, a small one gets further.
data:
  tokenizer: {kind: char}
  context: 64
  hold_out: 10%
stages:
  - name: lm
    model: {kind: transformer, layers: 2, width: 64, heads: 2, ffn_width: 192, tie: false}
    steps: 380
    batch_size: 16
report: {max_tokens: all}
