# A pretrained start for a few hundred images of your own, on one machine:
#   detvis train configs/retinanet/finetune.yaml --set data.source=YOUR_EXPORT
name: retinanet-finetune
entrypoint: exec python3 -m detvis.launch model_def:RetinaNetTrial

data:
  source: shapes
  sample_interval: 1000

hyperparameters:
  global_batch_size: 2
  epochs: 14
  validate_every: 2
  checkpoint_every: 2
  backbone: resnet18
  pretrained: timm/resnet18.a1_in1k
  head_channels: 64
  head_convs: 2
  class_loss: quality
  box_loss_weight: 2
  matching: top_k
  box_init_scale: 0.15  # At this learning rate, a full step of the last box layer is too large.
  box_lr_scale: 0.15
  anchor_size: auto
  min_size: auto  # By the size of the small objects.
  max_size: 1024
  min_scale: 0.85
  optimizer: adamw
  lr: 0.0007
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

# On a cluster, an error that will happen again is tried once, and not six times.
log_policies:
  - {name: detvis error, pattern: 'detvis \(a retry will not help\)', action: cancel_retries}

reproducibility:
  experiment_seed: 0
