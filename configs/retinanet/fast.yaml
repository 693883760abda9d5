# RetinaNet on COCO 2017 in under half the epochs, with what won in short runs on small data sets.
# It has not been run in full, so its accuracy is not known. const.yaml is the published recipe.
# To scale it, change slots_per_trial and global_batch_size, and nothing else.
name: retinanet-coco-fast
entrypoint: exec python3 -m detvis.launch model_def:RetinaNetTrial

data:
  source: coco2017
  downloaded_path: /var/tmp
  sample_interval: 100000

hyperparameters:
  global_batch_size: 16
  epochs: 12
  pretrained: timm/resnet50.a1_in1k
  backbone_lr_scale: 0.1
  class_loss: quality
  box_loss_weight: 2
  matching: top_k
  box_init_scale: 0.15
  box_lr_scale: 0.15
  flip: true
  min_size: 800
  max_size: 1333
  min_scale: 0.6
  scale_steps: 4  # Short sides of 480, 576, 704 and 800.
  zoom: 1.3
  mosaic: 0.25
  colour_jitter: 0.2
  ema_epochs: 0.5
  box_voting: true
  optimizer: muon
  lr: 0.001
  reference_batch_size: 16
  weight_decay: 0.05
  warmup_epochs: 0.135  # 1,000 steps at batch 16.
  lr_decay: cosine
  clip_grad_norm: 10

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
