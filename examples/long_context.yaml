# Doubles a context of 8,192 tokens with YaRN. Train it on documents that are longer than the old context.
# lightning-seqpar fit --config examples/long_context.yaml --data.train_files "books/*.txt"
seed_everything: 0
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  config:
    rope_parameters: {rope_type: yarn, factor: 2.0}
  learning_rate: 2.0e-5
  activation_checkpointing: true
  export_dir: smollm2-16k
data:
  train_files: docs/*.md
  sequence_length: 16384
trainer:
  devices: 2
  max_epochs: 1
  log_every_n_steps: 1
