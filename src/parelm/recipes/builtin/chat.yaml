# Fine-tune every weight of a small chat model, or of the one that --model names, on conversations.
data: {layout: chats, context: auto}
activation_checkpointing: auto
stages:
  - name: chat
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    epochs: 3
    batch_size: 8
    optimizer: {lr: 1e-4}
    keep_context: true
