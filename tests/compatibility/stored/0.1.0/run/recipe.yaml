seed: 0
device: cpu
precision: fp32
fit_steps: null
data:
  path: story.txt
  valid: null
  test: null
  text_field: null
  hold_out: 0.05
  tokenizer:
    kind: char
    vocab_size: null
    source: null
    trim: null
  context: 16
stages:
- objective:
    kind: causal
  methods: []
  steps: 6
  epochs: null
  minutes: null
  batch_size: 4
  accumulation: 1
  sampling: null
  optimizer:
    kind: auto
    lr: null
    weight_decay: 0.01
    betas:
    - 0.9
    - 0.95
    momentum: 0.9
    nesterov: false
    eps: 1.0e-08
    groups: []
  schedule:
    kind: linear
    warmup: 5%
    start: 0
    decay: null
    floor: 0.0
    staircase: false
  clip: 1.0
  validation:
    every: 20%
    batch_size: null
    context: null
    max_tokens: auto
    patience: null
    keep_best: true
  name: teacher
  model:
    kind: transformer
    layers: 1
    width: 8
    heads: 2
    kv_heads: null
    head_size: null
    ffn_width: 16
    dropout: 0.0
    tie: true
    rope_base: 10000.0
  context: null
  compare_with: null
- objective:
    kind: distill_top_k
    weight: 0.5
    final_weight: 0.05
    teacher: teacher
    cache: null
    k: 3
    support: gold_and_head
  methods:
  - kind: gradual_magnitude
    targets: null
    exclude: []
    embeddings: false
    sparsity: 0.5
    initial_sparsity: 0.0
    start: 0
    end: 70%
    every: null
    scope: tensor
    per_tensor: {}
    pattern: null
  - kind: range_qat
    targets: null
    exclude: []
    embeddings: true
    bits: 8
    per_tensor: {}
    bias_bits: null
    activation_bits: null
    activations: null
    mode: symmetric
    per_channel: false
    decay: 0.999
  steps: 12
  epochs: null
  minutes: null
  batch_size: 4
  accumulation: 1
  sampling: null
  optimizer:
    kind: adamw
    lr: 0.02
    weight_decay: 0.01
    betas:
    - 0.9
    - 0.95
    momentum: 0.9
    nesterov: false
    eps: 1.0e-08
    groups: []
  schedule:
    kind: linear
    warmup: 5%
    start: 0
    decay: null
    floor: 0.0
    staircase: false
  clip: 1.0
  validation:
    every: 20%
    batch_size: null
    context: null
    max_tokens: auto
    patience: null
    keep_best: true
  name: student
  model: null
  context: null
  compare_with: null
export: []
checkpoint:
  every: 5
  minutes: 5.0
  per_epoch: null
  keep: 1
logging:
  every: 1
  tensorboard: false
  histograms: false
report:
  max_tokens: auto
  speed: false
  other_text: null
