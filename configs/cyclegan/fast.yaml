# CycleGAN on monet2photo at 256 px, with the networks and losses of finetune.yaml.
# It has not been run in full, so its quality is not known. const.yaml is the blog post's model.
# To scale it, change slots_per_trial and global_batch_size, and nothing else.
name: cyclegan-monet-fast
entrypoint: exec python3 -m detvis.launch model_def:CycleGANTrial

data:
  source: monet2photo
  downloaded_path: /var/tmp
  img_height: 256
  img_width: 256
  channels: 3
  sample_interval: 3000

hyperparameters:
  global_batch_size: 4
  reference_batch_size: 4
  epochs: 20
  ema_epochs: 1
  networks: projected
  pretrained: timm/efficientnet_lite0.ra_in1k
  filters: 48
  lambda_cyc: 1
  lambda_id: 0.3
  pool_size: 0
  lr: 0.001
  b2: 0.99
  extractor: timm/inception_v3.tv_in1k  # Its features give kid.

searcher:
  name: single
  metric: quality  # The fall in kid, times the content that is kept.
  smaller_is_better: false

resources:
  slots_per_trial: 1
  shm_size: 16000000000  # In bytes: a master refuses a unit here.

# Data and compiled kernels stay on the node between containers.
bind_mounts:
  - host_path: /var/tmp
    container_path: /var/tmp

# On a cluster, an error that will happen again is tried once, and not six times.
log_policies:
  - {name: detvis error, pattern: 'detvis \(a retry will not help\)', action: cancel_retries}

reproducibility:
  experiment_seed: 0
