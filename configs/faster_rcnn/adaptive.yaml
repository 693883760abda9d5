# A search over Faster R-CNN's learning rate and weight decay on COCO 2017.
# searcher.max_time sets the length.
name: faster-rcnn-coco-search
entrypoint: exec python3 -m detvis.launch model_def:FasterRCNNTrial

data:
  source: coco2017
  downloaded_path: /var/tmp
  sample_interval: 100000

hyperparameters:
  global_batch_size: 16
  version: v1
  backbone: resnet50
  pretrained: timm/resnet50.a1_in1k  # A pretrained backbone has `norm: frozen` by default.
  flip: true
  min_size: 800
  max_size: 1333
  optimizer: sgd
  lr: {type: log, base: 10, minval: -2.5, maxval: -1.4}
  reference_batch_size: 16
  weight_decay: {type: log, base: 10, minval: -5, maxval: -3.3}
  warmup_epochs: 0.135  # 1,000 steps at batch 16.
  lr_decay: cosine

searcher:
  name: adaptive_asha
  max_trials: 16
  time_metric: epochs
  max_time: 9
  divisor: 3
  max_rungs: 3
  metric: map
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
