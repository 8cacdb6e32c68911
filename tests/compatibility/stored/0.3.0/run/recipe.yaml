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
  reader: null
  path: tasks
  valid: null
  test: null
  tasks: true
  held_out_tasks: null
  support: null
  hold_out: 0.05
  tokenizer: {kind: word, vocab_size: null, source: null, vocabulary: null, trim: null, extra_tokens: null, lowercase: false}
  context: 64
  pairs: {source_length: null, target_length: null, source_begin: null, source_end: null, target_begin: null, target_end: null,
    prefix: null}
  inputs: {words: null, history: null, turns: null, speaker: null, candidates: null}
  workers: 0
stages:
- name: student
  model: {kind: bilstm, layers: 1, units: 4, embedding_width: 4, alternating: false, highway: false, dropout: 0.0}
  objective: {kind: classify, label_smoothing: 0.0}
  methods: []
  steps: 10
  epochs: null
  minutes: null
  batch_size: 2
  accumulation: 1
  sampling: null
  fresh_starts: 0.0
  masking: {rate: 0.15, mask: 0.8, random: 0.1}
  meta:
    kind: reptile
    tasks: 10
    batches: 2
    inner: {kind: adam, lr: 0.0003}
    adversary:
      weight: 0.1
      loss: uniform
      batches: 1
      every: 1
      filters: 2
      optimizer:
        kind: sgd
        lr: 0.01
        weight_decay: 0.0
        betas: [0.9, 0.95]
        momentum: 0.9
        nesterov: true
        eps: 1.0e-08
        layer_decay: 1.0
        groups: []
      clip: 5.0
    adaptation_steps: 10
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
  head: {dropout: 0.1, bottleneck: null, kind: classifier, pooling: mean}
  init: null
  context: null
  keep_context: false
  compare_with: null
export: []
budget: null
checkpoint: {every: 5, minutes: 5.0, per_epoch: null, keep: 1}
logging: {every: 1, tensorboard: false, histograms: false}
report: {max_tokens: auto, speed: false, other_text: null, beams: 4}
callbacks: []
