# MobileNetV2, pretrained on ImageNet, learns TensorFlow's five kinds of flowers.
# To scale it, change slots_per_trial and global_batch_size, and nothing else.
name: classifier-flowers
entrypoint: exec python3 -m detvis.launch model_def:ClassifierTrial

data:
  source: flowers
  downloaded_path: /var/tmp
  sample_interval: 10000

hyperparameters:
  global_batch_size: 32
  epochs: 12
  pretrained: timm/mobilenetv2_100.ra_in1k  # Any timm model's hub name works here.
  trainable: all  # Or head.
  optimizer: adamw
  lr: 0.00014
  reference_batch_size: 32
  warmup_epochs: 0.5
  lr_decay: cosine
  label_smoothing: 0.1
  clip_grad_norm: 5

searcher:
  name: single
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
