# A search over CycleGAN's learning rate and Adam's first beta.
# searcher.max_time sets the length.
name: cyclegan-monet-search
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
  networks: post
  n_residual_blocks: 9
  lambda_cyc: 10.0
  lambda_id: 5.0
  lr: {type: log, base: 10, minval: -4.3, maxval: -3.2}
  reference_batch_size: 1
  b1: {type: double, minval: 0.3, maxval: 0.7}
  b2: 0.999
  extractor: timm/inception_v3.tv_in1k  # Its features give kid.

searcher:
  name: adaptive_asha
  max_trials: 16
  time_metric: epochs
  max_time: 18
  divisor: 3
  max_rungs: 3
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
