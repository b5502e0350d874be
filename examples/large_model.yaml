# A model and sequences that are both too large for one device: 2 data x 2 context x 2 tensor ranks, with FSDP.
# lightning-seqpar fit --config examples/large_model.yaml --data.train_files "chats/*.jsonl"
seed_everything: 0
model:
  name_or_path: Qwen/Qwen3-8B
  learning_rate: 1.0e-5
  warmup_steps: 20
  activation_checkpointing: true
  export_dir: qwen3-finetuned
data:
  sequence_length: 32768
trainer:
  devices: 8
  precision: bf16-mixed
  max_epochs: 1
  accumulate_grad_batches: 4
  gradient_clip_val: 1.0
  strategy:
    class_path: lightning_seqpar.SequenceParallelStrategy
    init_args:
      context_parallel_size: 2
      tensor_parallel_size: 2
      tensor_sequence_parallel: true
      fsdp: true
      sharded_checkpoints: true
  callbacks:
    - class_path: lightning_seqpar.RNGSyncCallback
    - class_path: lightning_seqpar.SequenceParallelMonitor
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        every_n_train_steps: 100
