# MicroNet's word model, a step at a time: adaptive softmax, cache, Hebbian update, distillation, compression.
# The first three stages are there to show what each step adds. Only the last five make the final model.
data:
  tokenizer: {kind: word}
  context: 256
stages:
  - &training
    name: adaptive
    model: &student
      kind: micronet
      layers: 3
      width: 128
      heads: 4
      head_size: 24
      window: 48
      cutoffs: [1500, 8000]
      cluster_widths: [128, 48, 12]
    epochs: 1
    batch_size: 6
    sampling: windows
    optimizer: {weight_decay: 0.15}
    clip: 0.5
    validation: {every: 50%, max_tokens: 16384}
  - <<: *training
    name: cache
    model: &cached {<<: *student, cache: {size: 1000}}
    compare_with: adaptive
  - <<: *training
    name: hebbian
    model: *cached
    methods: [hebbian]
    compare_with: cache
  - <<: *training
    name: teacher
    model: {<<: *student, layers: 4, width: 192, head_size: 32, cluster_widths: [192, 96, 24]}
    methods: [hebbian]
    epochs: 1.5
  - <<: *training
    name: distilled
    model: *cached
    methods: [hebbian]
    objective: {kind: distill_top_k, teacher: teacher, k: 30, weight: 0.5, final_weight: 0.05}
    compare_with: hebbian
  - <<: *training
    name: pruned
    model: distilled
    methods: [{kind: gradual_magnitude, sparsity: 0.358, end: 70%, targets: [blocks, vocabulary.clusters]}]
    optimizer: {kind: muon, lr: 1e-3}
    epochs: 0.25
  - name: searched
    methods: [{kind: cache_search, size: 2000}]
    steps: 0
  - name: quantized
    methods: [{kind: range_qat, bits: 6, bias_bits: 8, activation_bits: 9, per_channel: true, decay: 0.9}]
    optimizer: {kind: adamw, lr: 1e-4, groups: {match: cache, lr: 0}}
    steps: 40
    sampling: windows
    validation: {every: 100%, max_tokens: 16384}
report: {max_tokens: 100000}
