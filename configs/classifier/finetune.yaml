# A pretrained start for a few hundred images of your own:
#   detvis train configs/classifier/finetune.yaml --set data.source=CLASS_FOLDERS_OR_PARQUET
# To scale it, change slots_per_trial and global_batch_size, and nothing else.
name: classifier-finetune
entrypoint: exec python3 -m detvis.launch model_def:ClassifierTrial

data:
  # Add `source` here, or set it as above.
  sample_interval: 1000

hyperparameters:
  global_batch_size: 16
  epochs: 5
  pretrained: timm/mobilenetv2_100.ra_in1k  # Any timm model's hub name works here.
  trainable: all  # Or head.
  optimizer: adamw
  lr: 0.0001
  reference_batch_size: 16
  warmup_epochs: 0.5
  lr_decay: cosine
  label_smoothing: 0.1
  clip_grad_norm: 5

searcher:
  name: single
  metric: loss  # On a few dozen images, accuracy would keep an early and lucky model.
  smaller_is_better: true

resources:
  slots_per_trial: 1
  shm_size: 16000000000  # In bytes: a master refuses a unit here.

# On a cluster, an error that will happen again is tried once, and not six times.
log_policies:
  - {name: detvis error, pattern: 'detvis \(a retry will not help\)', action: cancel_retries}

reproducibility:
  experiment_seed: 0
