# LoRA on chats.
# lightning-seqpar fit --config examples/lora.yaml --data.train_files "my_chats/*.jsonl"
seed_everything: 0
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {r: 16, lora_alpha: 32}
  learning_rate: 2.0e-4
  export_dir: smollm2-lora
data:
  train_files: examples/data/chats.jsonl
  sequence_length: 2048
trainer:
  devices: 2
  max_epochs: 3
  log_every_n_steps: 1
