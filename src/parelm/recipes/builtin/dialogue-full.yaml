# GPT-2 with two heads, meta-trained on MetaLWOz as in DSTC8.
data:
  tasks: true
  held_out_tasks: 4
  support: 128
  inputs: {history: 5, turns: 12, speaker: user, candidates: 2}
  context: 512
stages:
  - name: episodes
    model: openai-community/gpt2
    head: dialogue
    objective: {kind: reply, language_weight: 2, choice_weight: 1}
    meta: {kind: first_order_maml, tasks: 2, batches: 2, inner: {kind: sgd, lr: 0.01}, adaptation_steps: 1}
    steps: 100
    batch_size: 128
    optimizer: {kind: adamw, lr: 1e-3}
    validation: {max_tokens: all}
report: {max_tokens: all}
