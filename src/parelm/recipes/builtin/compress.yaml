# Train a teacher, distill it into a student, prune its FFN channels, quantize to 4 bits and export to GGUF.
data:
  tokenizer: {kind: auto, vocab_size: 2048}
  context: 128
stages:
  - name: teacher
    model: {kind: transformer, layers: 8, width: 160, heads: 5, ffn_width: 384}
    steps: 1600
    batch_size: 16
  - name: student
    model: {kind: transformer, layers: 3, width: 128, heads: 4}
    objective: {kind: distill, teacher: teacher, weight: 0.8, final_weight: 0.4}
    steps: 1500
    batch_size: 16
  - name: prune
    objective: {kind: distill, teacher: teacher}
    methods: [{kind: structured, ffn: 45%}]
    optimizer: {kind: muon, lr: 2e-3}
    steps: 200
    batch_size: 16
  - name: quantize
    objective: {kind: distill, teacher: teacher}
    methods: [{kind: qat, bits: 4}]
    optimizer: {kind: muon, lr: 5e-4}
    steps: 120
    batch_size: 16
export: [gguf]
