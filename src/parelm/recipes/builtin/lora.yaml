# Train LoRA adapters for a small chat model, or for the one that --model names, on conversations.
data: {layout: chats, context: auto}
activation_checkpointing: auto
stages:
  - name: lora
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    methods: [{kind: lora, rank: 16, alpha: 32}]
    epochs: 3
    batch_size: 8
    optimizer: {lr: 3e-4}
    keep_context: true
report: {speed: false}  # A merged adapter changes no shape, and timing would need the model in float32.
