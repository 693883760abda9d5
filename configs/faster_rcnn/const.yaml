# Faster R-CNN v1 on COCO 2017: torchvision's published recipe, with a backbone from the hub.
# To scale it, change slots_per_trial and global_batch_size, and nothing else.
name: faster-rcnn-coco
entrypoint: exec python3 -m detvis.launch model_def:FasterRCNNTrial

data:
  source: coco2017
  downloaded_path: /var/tmp
  sample_interval: 100000

hyperparameters:
  global_batch_size: 16
  epochs: 26
  version: v1
  backbone: resnet50
  pretrained: timm/resnet50.a1_in1k  # A pretrained backbone has `norm: frozen` by default.
  flip: true
  min_size: 800
  max_size: 1333
  optimizer: sgd
  lr: 0.02
  reference_batch_size: 16
  weight_decay: 0.0001
  warmup_epochs: 0.135  # 1,000 steps at batch 16.
  lr_decay: step
  decay_epochs: [16, 22]

searcher:
  name: single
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
