seed: 0
device: cpu
precision: fp32
parallel: {kind: ddp, processes: 1, backend: auto}
activation_checkpointing: false
compile: auto
fit_steps: null
data:
  layout: null
  text_field: null
  source_field: null
  target_field: null
  label_field: null
  pair_field: null
  labeled_by: null
  ignore_labels: false
  reader: null
  path: pairs.jsonl
  valid: null
  test: null
  tasks: false
  held_out_tasks: null
  support: null
  hold_out: 0.05
  tokenizer: {kind: auto, vocab_size: 320, source: null, vocabulary: null, trim: null, extra_tokens: null, lowercase: false}
  context: 64
  chat_template: null
  pairs: {source_length: null, target_length: null, source_begin: null, source_end: null, target_begin: null, target_end: null,
    prefix: null}
  inputs: {words: null, history: null, turns: null, speaker: null, candidates: null}
  workers: 0
stages:
- name: base
  model:
    kind: encoder
    layers: 2
    width: 32
    heads: 2
    kv_heads: 1
    head_size: null
    bare_head: false
    ffn_width: 64
    block: attention
    toeplitz: false
    positions: {kind: rotary, k: 8, values: false, window: false, buckets: 32, max_distance: 128, two_way: null,
      in_source: false}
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
  objective: {kind: rerank}
  methods: []
  steps: 3
  epochs: null
  minutes: null
  batch_size: 4
  accumulation: 1
  sampling: null
  fresh_starts: 0.0
  train_on: answers
  pack: true
  masking: {rate: 0.15, mask: 0.8, random: 0.1}
  meta: null
  optimizer:
    kind: auto
    lr: null
    weight_decay: 0.01
    betas: [0.9, 0.95]
    momentum: 0.9
    nesterov: false
    eps: 1.0e-08
    layer_decay: 1.0
    groups: []
  schedule: {kind: linear, warmup: 5%, start: 0, decay: null, floor: 0.0, staircase: false, unfreeze: null, momentum: null}
  clip: 1.0
  clip_value: null
  validation: {every: 20%, batch_size: null, context: null, max_tokens: auto, patience: null, keep_best: true, at_start: false}
  head: {dropout: 0.1, bottleneck: null, pooling: mean, kind: reranker}
  init: null
  prime: true
  context: null
  keep_context: false
  keep_zeros: true
  compare_with: null
- name: student
  model: null
  objective: {kind: distill_encoder, weight: 0.5, final_weight: null, teacher: base, temperature: 2.0, divergence: forward_kl,
    hidden_weight: 1.0, cache: null}
  methods: []
  steps: 8
  epochs: null
  minutes: null
  batch_size: 4
  accumulation: 1
  sampling: null
  fresh_starts: 0.0
  train_on: answers
  pack: true
  masking: {rate: 0.15, mask: 0.8, random: 0.1}
  meta: null
  optimizer:
    kind: sgd
    lr: null
    weight_decay: 0.01
    betas: [0.9, 0.95]
    momentum: 0.9
    nesterov: false
    eps: 1.0e-08
    layer_decay: 1.0
    groups: []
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
export: []
budget: null
checkpoint: {every: 2, minutes: 5.0, per_epoch: null, keep: 1, keep_finished: null}
logging: {every: 1, tensorboard: false, histograms: false}
report: {max_tokens: auto, speed: false, other_text: null, beams: 4}
callbacks: []
