# MicroNet at its published size, for WikiText-103 and a GPU: a student of 8.3M parameters.
data:
  tokenizer: {kind: word}
  context: 1152
stages:
  - &training
    name: teacher
    model:
      kind: micronet
      layers: 16
      width: 512
      heads: 8
      head_size: 64
      ffn_width: 1536
      window: 96
      cutoffs: [3500, 25000]
      cluster_widths: [512, 256, 16]
    steps: 200000
    batch_size: 10
    sampling: random
    optimizer: {kind: adam, lr: 1e-3, betas: [0.9, 0.999], weight_decay: 0}
    schedule: {kind: cosine, warmup: 1000}
    clip: 0.5
    validation: {every: 500, context: 4032, max_tokens: all}
  - <<: *training
    name: distilled
    model:
      kind: micronet
      layers: 8
      width: 256
      heads: 8
      head_size: 24
      ffn_width: 768
      window: 96
      cutoffs: [3500, 25000]
      cluster_widths: [256, 64, 4]
      cache: {size: 2000, theta: 0.016, share: 0.07}
    methods: [{kind: hebbian, floor: 0.01, limit: 500}]
    objective: {kind: distill_top_k, teacher: teacher, k: 30, weight: 0.5, final_weight: 0.05}
  - <<: *training
    name: pruned
    model: distilled
    # The original gives each tensor its own sparsity, in a schedule file. To follow one, use:
    # methods: [{kind: distiller, file: schedule.yaml, rename: micronet, epoch_steps: 1000}]
    methods: [{kind: gradual_magnitude, sparsity: 0.358, embeddings: true, end: 175000, every: 1000}]
    steps: 175000
    optimizer: {kind: adam, lr: 1e-4, betas: [0.9, 0.999], weight_decay: 0}
    schedule: {kind: constant, warmup: 0}
  - name: searched
    methods: [{kind: cache_search, size: 3000, max_tokens: 250000}]
    steps: 0
  - name: quantized
    methods: [{kind: range_qat, bits: 9, bias_bits: 9, activation_bits: 9, per_channel: true}]
    optimizer: {kind: adam, lr: 0}
    steps: 1
    batch_size: 1
report: {max_tokens: all}
