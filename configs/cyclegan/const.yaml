# CycleGAN on monet2photo: the networks of Determined's blog post, on the paper's schedule.
# To scale it, change slots_per_trial and global_batch_size, and nothing else.
name: cyclegan-monet
entrypoint: exec python3 -m detvis.launch model_def:CycleGANTrial

data:
  source: monet2photo
  downloaded_path: /var/tmp
  img_height: 256
  img_width: 256
  channels: 3
  sample_interval: 3000

hyperparameters:
  global_batch_size: 1
  epochs: 200
  decay_epoch: 100
  networks: post
  n_residual_blocks: 9
  lambda_cyc: 10.0
  lambda_id: 5.0
  lr: 0.0002
  reference_batch_size: 1
  b1: 0.5
  b2: 0.999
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
