# A pretrained start for a few hundred images of your own:
#   detvis train configs/faster_rcnn/finetune.yaml --set data.source=YOUR_EXPORT
# To scale it, change slots_per_trial and global_batch_size, and nothing else.
name: faster-rcnn-finetune
entrypoint: exec python3 -m detvis.launch model_def:FasterRCNNTrial

data:
  # Add `source` here, or set it as above.
  sample_interval: 1000

hyperparameters:
  global_batch_size: 2
  epochs: 12
  validate_every: 3
  pretrained: timm/mobilenetv3_large_100.ra_in1k
  backbone_lr_scale: 0.2
  head_channels: 64
  proposals: 300
  regions_per_image: 256
  anchor_size: auto
  min_size: auto  # By the size of the small objects.
  max_size: auto  # 1333, unless large images have small objects.
  crop_size: auto  # Where all objects are small, it trains on crops.
  zoom: 1.3
  mosaic: 0.5
  colour_jitter: 0.2
  ema_epochs: 1
  box_voting: true
  optimizer: muon
  lr: 0.003
  reference_batch_size: 2
  warmup_epochs: 0.5
  lr_decay: cosine
  clip_grad_norm: 10

searcher:
  name: single
  metric: map
  smaller_is_better: false

resources:
  slots_per_trial: 1
  shm_size: 16000000000  # In bytes: a master refuses a unit here.

# On a cluster, an error that will happen again is tried once, and not six times.
log_policies:
  - {name: detvis error, pattern: 'detvis \(a retry will not help\)', action: cancel_retries}

reproducibility:
  experiment_seed: 0
