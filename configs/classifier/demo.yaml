# A small MobileNetV2 learns generated shapes from scratch: no network, a minute on 2 cores.
name: classifier-demo
entrypoint: exec python3 -m detvis.launch model_def:ClassifierTrial

data:
  source: shapes
  sample_interval: 1200

hyperparameters:
  global_batch_size: 16
  epochs: 8
  backbone: mobilenetv2_050
  pretrained: null
  image_size: 64
  min_crop_area: 0.7
  optimizer: adamw
  lr: 0.001
  reference_batch_size: 16
  warmup_epochs: 0.5
  lr_decay: cosine
  clip_grad_norm: 5

searcher:
  name: single
  metric: accuracy
  smaller_is_better: false

resources:
  slots_per_trial: 1

# On a cluster, an error that will happen again is tried once, and not six times.
log_policies:
  - {name: detvis error, pattern: 'detvis \(a retry will not help\)', action: cancel_retries}

reproducibility:
  experiment_seed: 0
