# A small Faster R-CNN learns generated shapes from scratch: no network, minutes on 2 cores.
name: faster-rcnn-demo
entrypoint: exec python3 -m detvis.launch model_def:FasterRCNNTrial

data:
  source: shapes
  sample_interval: 1000

hyperparameters:
  global_batch_size: 8
  epochs: 3
  backbone: resnet18
  pretrained: null
  head_channels: 64
  proposals: 200
  regions_per_image: 32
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
