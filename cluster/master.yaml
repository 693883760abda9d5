# A master for `det deploy local cluster-up --master-config-path cluster/master.yaml`.
# For a master that is already set up, copy `task_container_defaults` to its own config.

# The PostgreSQL container that `det deploy local` starts. It passes the password itself.
db:
  host: determined-db
  port: 5432
  name: determined
  user: postgres

# With several nodes, this must be a shared file system that has the same path on each.
checkpoint_storage:
  type: shared_fs
  host_path: /srv/determined

task_container_defaults:
  # A TensorBoard container installs the profile plugin, which upgrades protobuf and NumPy past
  # what TensorBoard 2.9 of the default image can import. This hook runs after that installation.
  startup_hook: |
    if [ "$DET_TASK_TYPE" = TENSORBOARD ] &&
      python3 -m pip show tensorboard | grep '^Version: 2\.9\.'; then
      python3 -m pip install --quiet --no-deps protobuf==3.20.3 numpy==1.24.4
    fi
