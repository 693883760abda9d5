# A search over the classifier's learning rate, decay and cropping.
# searcher.max_time sets the length.
name: classifier-flowers-search
entrypoint: exec python3 -m detvis.launch model_def:ClassifierTrial

data:
  source: flowers
  downloaded_path: /var/tmp
  sample_interval: 10000

hyperparameters:
  global_batch_size: 32
  pretrained: timm/mobilenetv2_100.ra_in1k  # Any timm model's hub name works here.
  trainable: all  # Or head.
  optimizer: adamw
  lr: {type: log, base: 10, minval: -5, maxval: -3}
  weight_decay: {type: log, base: 10, minval: -3, maxval: -0.7}
  min_crop_area: {type: categorical, vals: [0.08, 0.35, 0.7]}
  reference_batch_size: 32
  warmup_epochs: 0.5
  lr_decay: cosine
  label_smoothing: 0.1
  clip_grad_norm: 5

searcher:
  name: adaptive_asha
  max_trials: 16
  time_metric: epochs
  max_time: 9
  divisor: 3
  max_rungs: 3
  metric: accuracy
  smaller_is_better: false

resources:
  slots_per_trial: 1
  shm_size: 16000000000  # In bytes: a master refuses a unit here.

# Data, weights and compiled kernels stay on the node between containers.
bind_mounts:
  - host_path: /var/tmp
    container_path: /var/tmp

# On a cluster, an error that will happen again is tried once, and not six times.
log_policies:
  - {name: detvis error, pattern: 'detvis \(a retry will not help\)', action: cancel_retries}

reproducibility:
  experiment_seed: 0
