# Meta-train a small dialogue model, or the GPT-2 that --model names, on a file of dialogues for each domain.
data:
  tasks: true
  held_out_tasks: 3
  support: 128
  tokenizer: {kind: auto, vocab_size: 2048}
  inputs: {history: 3}
  context: 160
stages:
  - name: pooled
    model: {kind: transformer, layers: 3, width: 128, heads: 4}
    head: dialogue
    objective: {kind: reply, language_weight: 1, history_weight: 1}
    steps: 3000
    batch_size: 16
    validation: {every: 20%, max_tokens: 40000}
  - name: choosing  # A model must know the language before it can learn much from one bit a reply.
    objective: {kind: reply, language_weight: 1, choice_weight: 3}
    steps: 2000
    batch_size: 16
    optimizer: {kind: muon, lr: 3e-3}
    validation: {every: 20%, max_tokens: 80000, keep_best: false}
  - name: episodes
    objective: {kind: reply, language_weight: 1, choice_weight: 1}
    meta: {kind: reptile, tasks: 1, batches: 51, inner: {kind: adam, lr: 1e-3}, adaptation_steps: 50}
    steps: 16
    batch_size: 16
    optimizer: {kind: adamw, lr: 5e-4}
    validation: {every: 50%, max_tokens: 80000, keep_best: false}
report: {max_tokens: 100000}
