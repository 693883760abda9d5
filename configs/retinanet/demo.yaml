# A small RetinaNet learns generated shapes from scratch: no network, minutes on 2 cores.
name: retinanet-demo
entrypoint: exec python3 -m detvis.launch model_def:RetinaNetTrial

data:
  source: shapes
  sample_interval: 1000

hyperparameters:
  global_batch_size: 8
  epochs: 3
  backbone: resnet18
  pretrained: null
  head_channels: 64
  head_convs: 2
  anchor_size: 16
  min_size: 96
  max_size: 128
  optimizer: adamw
  lr: 0.0005
  reference_batch_size: 8
  warmup_epochs: 0.3
  lr_decay: cosine
  clip_grad_norm: 10

searcher:
  name: single
  metric: map
  smaller_is_better: false

resources:
  slots_per_trial: 1

# On a cluster, an error that will happen again is tried once, and not six times.
log_policies:
  - {name: detvis error, pattern: 'detvis \(a retry will not help\)', action: cancel_retries}

reproducibility:
  experiment_seed: 0
