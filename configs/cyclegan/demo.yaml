# A small CycleGAN turns filled shapes into outlines and back: no network, minutes on 2 cores.
name: cyclegan-demo
entrypoint: exec python3 -m detvis.launch model_def:CycleGANTrial

data:
  source: shapes
  img_height: 64
  img_width: 64
  sample_interval: 200

hyperparameters:
  global_batch_size: 2
  reference_batch_size: 2
  epochs: 6
  n_residual_blocks: 3
  filters: 16

searcher:
  name: single
  metric: loss_cycle
  smaller_is_better: true

resources:
  slots_per_trial: 1

# On a cluster, an error that will happen again is tried once, and not six times.
log_policies:
  - {name: detvis error, pattern: 'detvis \(a retry will not help\)', action: cancel_retries}

reproducibility:
  experiment_seed: 0
