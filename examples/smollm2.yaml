# lightning-seqpar fit --config examples/smollm2.yaml --data.train_files "my_text/*.txt"
seed_everything: 0
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  learning_rate: 5.0e-5
  activation_checkpointing: true
  export_dir: smollm2-finetuned
data:
  train_files: docs/*.md
  sequence_length: 4096
trainer:
  strategy: seqpar_ring
  devices: 2
  max_epochs: 1
  log_every_n_steps: 1
