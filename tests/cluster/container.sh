# One node's container, in a mount namespace of its own. Determined writes to fixed places in /run
# and /tmp, and what it leaves there would make later local runs believe that they are on a cluster.
set -e
mount -t tmpfs tmpfs /run
mkdir -p /run/outer-tmp /run/determined/{info,workdir,train/logs,train/model}
mount --rbind /tmp /run/outer-tmp
mount -t tmpfs tmpfs /tmp
for needed in $NEEDED_IN_TMP; do
  ln -s "/run/outer-tmp/$needed" "/tmp/$needed"
done
for stream in 1:stdout 2:stderr; do
  ln -s "/proc/$$/fd/${stream%:*}" "/run/determined/train/logs/${stream#*:}.log"
done
cd /run/determined/workdir

if (cd / && python3 -c "import detvis.launch" 2>/dev/null); then
  echo "detvis is installed, so this would not test the uploaded folder" >&2
  exit 1
fi

python3 -m determined.exec.prep_container --download_context_directory --resources --proxy
# Saves a second of compiling. Python uses bytecode only for a source of the same mtime and size.
(cd "$CHECKOUT" && find detvis -name __pycache__ -exec cp -r --parents -t "$OLDPWD" {} +)
source startup-hook.sh
python3 -m determined.exec.prep_container --rendezvous
exec python3 -m determined.exec.launch
