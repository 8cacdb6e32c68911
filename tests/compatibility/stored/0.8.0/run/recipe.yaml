seed: 0
device: auto
precision: fp32
parallel: {kind: ddp, processes: 1, backend: auto}
activation_checkpointing: false
compile: auto
fit_steps: null
data:
  layout: null
  encoding: null
  text_field: null
  source_field: null
  target_field: null
  label_field: null
  pair_field: null
  labeled_by: null
  ignore_labels: false
  reader: null
  path: calls.jsonl
  valid: null
  test: null
  unlabeled: null
  replay: null
  replay_share: 0.2
  tasks: false
  held_out_tasks: null
  support: null
  hold_out: 0.2
  tokenizer: {kind: bpe, vocab_size: 280, source: null, vocabulary: null, trim: null, learn: null, extra_tokens: null,
    lowercase: false}
  context: 32
  chat_template: null
  pairs: {source_length: null, target_length: null, source_begin: null, source_end: null, target_begin: null, target_end: null,
    prefix: null}
  inputs: {words: null, history: null, turns: null, speaker: null, candidates: null}
  workers: 0
stages:
- name: base
  model:
    kind: encoder
    layers: 1
    width: 32
    heads: 2
    kv_heads: null
    head_size: null
    bare_head: false
    ffn_width: null
    block: attention
    toeplitz: false
    positions: {kind: rotary, k: 8, values: false, window: false, buckets: 32, max_distance: 128, two_way: null,
      in_source: false, absolute: null}
    rope_base: 10000.0
    max_length: null
    activation: swiglu
    norm: rms
    norm_placement: pre
    norm_eps: 1.0e-05
    bias: false
    head_bias: false
    tie: true
    dropout: 0.0
    attention_dropout: 0.0
    ffn_dropout: 0.0
    layer_drop: 0.0
  objective: {kind: tag, label_smoothing: 0.0, dropout: true, word_dropout: 0.0, average: words}
  methods: []
  steps: 30
  epochs: null
  minutes: null
  batch_size: 8
  accumulation: 1
  sampling: null
  fresh_starts: 0.0
  short_windows: 0.0
  train_on: answers
  pack: true
  masking: {rate: 0.15, mask: 0.8, random: 0.1}
  meta: null
  optimizer:
    kind: auto
    lr: null
    relative: false
    weight_decay: 0.01
    betas: [0.9, 0.95]
    momentum: 0.9
    nesterov: false
    eps: 1.0e-08
    layer_decay: 1.0
    groups: []
  precondition: 0
  schedule: {kind: linear, warmup: 5%, start: 0, decay: null, floor: 0.0, staircase: false, unfreeze: null, momentum: null}
  clip: 1.0
  clip_value: null
  validation: {every: 20%, batch_size: null, context: null, max_tokens: auto, patience: null, keep_best: true, at_start: false}
  head: {dropout: 0.1, bottleneck: null, kind: extractor}
  init: null
  prime: true
  context: null
  keep_context: false
  keep_zeros: true
  compare_with: null
  only_if_behind: null
- name: student
  model: null
  objective: {kind: tag, label_smoothing: 0.0, dropout: true, word_dropout: 0.0, average: words}
  methods: []
  steps: 6
  epochs: null
  minutes: null
  batch_size: 8
  accumulation: 1
  sampling: null
  fresh_starts: 0.0
  short_windows: 0.0
  train_on: answers
  pack: true
  masking: {rate: 0.15, mask: 0.8, random: 0.1}
  meta: null
  optimizer:
    kind: sgd
    lr: null
    relative: false
    weight_decay: 0.01
    betas: [0.9, 0.95]
    momentum: 0.0
    nesterov: false
    eps: 1.0e-08
    layer_decay: 1.0
    groups: []
  precondition: 0
  schedule: {kind: linear, warmup: 5%, start: 0, decay: null, floor: 0.0, staircase: false, unfreeze: null, momentum: null}
  clip: 1.0
  clip_value: null
  validation: {every: 20%, batch_size: null, context: null, max_tokens: auto, patience: null, keep_best: false,
    at_start: false}
  head: null
  init: null
  prime: true
  context: null
  keep_context: false
  keep_zeros: true
  compare_with: null
  only_if_behind: null
export: [onnx]
budget: null
checkpoint: {every: 2, minutes: 5.0, per_epoch: null, keep: 2, keep_finished: null}
logging: {every: 10, tensorboard: false, histograms: false}
report: {max_tokens: auto, examples: 1000, each_stage: true, beside: null, speed: false, quick: false, other_text: null,
  beams: 4}
callbacks: []
