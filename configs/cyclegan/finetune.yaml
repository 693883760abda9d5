# A CycleGAN on a frozen ImageNet backbone, for a few hundred images in trainA/ and trainB/:
#   detvis train configs/cyclegan/finetune.yaml --set data.source=YOUR_FOLDER
# To scale it, change slots_per_trial and global_batch_size, and nothing else.
name: cyclegan-finetune
entrypoint: exec python3 -m detvis.launch model_def:CycleGANTrial

data:
  # Add `source` here, or set it as above.
  img_height: 128
  img_width: 128
  sample_interval: 500

hyperparameters:
  global_batch_size: 2
  reference_batch_size: 2
  epochs: 20
  validate_every: 10
  ema_epochs: 2
  networks: projected
  pretrained: timm/efficientnet_lite0.ra_in1k
  filters: 24
  lambda_cyc: 1
  lambda_id: 0.3
  pool_size: 0
  lr: 0.002
  b2: 0.99
  extractor: timm/inception_v3.tv_in1k  # Its features give kid. Training does not use them.

searcher:
  name: single
  metric: quality  # The fall in kid, times the content that is kept.
  smaller_is_better: false

resources:
  slots_per_trial: 1
  shm_size: 16000000000  # In bytes: a master refuses a unit here.

# On a cluster, an error that will happen again is tried once, and not six times.
log_policies:
  - {name: detvis error, pattern: 'detvis \(a retry will not help\)', action: cancel_retries}

reproducibility:
  experiment_seed: 0
