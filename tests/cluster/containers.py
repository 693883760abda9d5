"""A trial's containers: their image, their environment, their logs, and their end."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import threading
import time
import venv
from contextlib import suppress
from pathlib import Path

from tests.cluster import recorded
from tests.cluster.master import EXPERIMENT_ID, EXPIRED_TOKEN

# After a container's command has ended, its log shipper waits so long for the output to end.
_SECONDS_FOR_LOGS = 30


def make_image(folder):
    """A Python with this one's libraries. It reads no .pth files of theirs, so it has no detvis."""
    venv.create(folder, symlinks=True)
    (site_packages,) = folder.glob("lib/python*/site-packages")
    (site_packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin"


def environment_of(master, trial, checkpoint, folder, image):
    """What all containers of an allocation are given."""
    config, run, task = master.config, len(trial.exit_codes) + 1, f"task-{trial.id}"
    in_use = [folder, master.storage, Path.cwd(), Path(sys.prefix), Path(sys.base_prefix)]
    in_use += [image, (image / "python3").resolve()]
    asked = config["environment"]["environment_variables"]["cpu"]
    return recorded.container_environment() | {
        "PATH": f"{image}:{os.environ['PATH']}",
        "NEEDED_IN_TMP": " ".join({p.parts[2] for p in in_use if p.is_relative_to("/tmp")}),
        "CHECKOUT": str(Path.cwd()),
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "PIP_NO_INDEX": "1",
        "DET_MASTER": master.url,
        "DET_MASTER_ADDR": "127.0.0.1",
        "DET_MASTER_HOST": "127.0.0.1",
        "DET_MASTER_PORT": str(master.server_port),
        "DET_USER_TOKEN": EXPIRED_TOKEN,
        "DET_TASK_ID": task,
        "DET_ALLOCATION_ID": f"{task}.{run}",
        "DET_EXPERIMENT_ID": str(EXPERIMENT_ID),
        "DET_TRIAL_ID": str(trial.id),
        "DET_TRIAL_RUN_ID": str(run),
        "DET_EXPERIMENT_CONFIG": json.dumps(config),
        "DET_HPARAMS": json.dumps(trial.hparams),
        "DET_STEPS_COMPLETED": str(checkpoint.get("steps_completed", 0)),
        **({"DET_LATEST_CHECKPOINT": checkpoint["uuid"]} if checkpoint else {}),
        **dict(variable.split("=", 1) for variable in asked),
    }


class Container:
    def __init__(self, rank, slots, environment, log):
        own = {
            "DET_AGENT_ID": f"node-{rank}",
            "DET_RESOURCES_ID": f"node-{rank}",
            "DET_SLOT_IDS": json.dumps(list(range(slots))),
        }
        self.process = subprocess.Popen(
            ["unshare", "--mount", "bash", Path(__file__).with_name("container.sh")],
            env=os.environ | environment | own,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self.shipper = threading.Thread(target=self._ship, args=[log], daemon=True)
        self.shipper.start()

    def _ship(self, log):
        for line in self.process.stdout:
            log.append(line)
            print(line, end="", flush=True)

    def terminate(self):
        self.process.terminate()

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def has_ended(self):
        if self.process.poll() is None:
            return False
        self.shipper.join(_SECONDS_FOR_LOGS)
        self.kill()
        return True


def wait_for(containers):
    """Their exit codes. When one fails, a master kills the rest."""
    running = list(containers)
    while running:
        time.sleep(0.05)
        for ended in [container for container in running if container.has_ended()]:
            running.remove(ended)
            for other in running if ended.process.returncode else []:
                other.kill()
    return [container.process.returncode for container in containers]
