# DPO with an adapter. The base under it is the reference, so the weights are held once.
# lightning-seqpar fit --config examples/dpo.yaml --data.train_files "my_pairs/*.jsonl"
seed_everything: 0
dpo:
  beta: 0.1
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {r: 16, lora_alpha: 32}
  learning_rate: 2.0e-5
  export_dir: smollm2-dpo
data:
  train_files: examples/data/pairs.jsonl
  sequence_length: 2048
trainer:
  devices: 2
  max_epochs: 3
  log_every_n_steps: 1
