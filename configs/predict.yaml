# A trained model on a folder of images, with the results of `detvis predict`:
#   det experiment create configs/predict.yaml . --config data.model=UUID
# The end of the log says how to download them. To scale it, change slots_per_trial.
name: predict
entrypoint: exec python3 -m detvis.launch predict

data:
  model: CHECKPOINT_UUID  # Or a registered model's NAME or NAME:VERSION, or a path.
  source: /data/photos  # Every node must have it: see bind_mounts.
  pictures: true
  downloaded_path: /var/tmp

bind_mounts:
  - {host_path: /var/tmp, container_path: /var/tmp}
  # - {host_path: /mnt/photos, container_path: /data/photos, read_only: true}

searcher:
  name: single
  metric: images
  smaller_is_better: false

resources:
  slots_per_trial: 1

# On a cluster, an error that will happen again is tried once, and not six times.
log_policies:
  - {name: detvis error, pattern: 'detvis \(a retry will not help\)', action: cancel_retries}
