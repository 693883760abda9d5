"""`det experiment create` against the stand-in master, as tests call it."""

import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

from tests.cluster import recorded
from tests.cluster.master import Trial
from tests.cluster.scenario import Scenario
from tests.support import ROOT, unavailable

# In a PID namespace, nothing outlives the scenario.
ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
]
SPINNERS = ("Preparing files", "Scheduling task")


@dataclass
class Experiment:
    storage: Path
    log: str
    accepted: bool
    files: list
    trials: list

    @property
    def trial(self):
        (only,) = self.trials
        return only

    @property
    def saved_steps(self):
        return [checkpoint["steps_completed"] for checkpoint in self.trial.checkpoints]

    def reported(self, group):
        return [line for line in self.trial.metrics if line["group"] == group]

    @property
    def last_checkpoint(self):
        return self.storage / self.trial.checkpoints[-1]["uuid"]


@cache
def can_isolate():
    probe = " ".join([*ISOLATED, "ip link set lo up"])
    return subprocess.run(probe, shell=True, capture_output=True).returncode == 0


def own_trial(folder, code):
    """The overrides and the flags that run the class `Own` of `code`."""
    (folder / "own.py").write_text(code)
    return {"entrypoint": "exec python3 -m detvis.launch own:Own"}, ["--include", folder / "own.py"]


def require_stand_in():
    if not can_isolate():
        unavailable("needs Linux namespaces, with unshare and ip")
    if not recorded.SHARED.is_dir():
        unavailable("needs a real master's replies and Determined's schemas in ../shared")


def submit(folder, config, overrides, *, flags=(), storage=None, ok=True, context=ROOT, **more):
    """`ok` says whether all trials complete. `more` are fields of the `Scenario`."""
    require_stand_in()
    folder.mkdir(exist_ok=True)
    storage = storage or folder / "storage"
    storage.mkdir(exist_ok=True)
    settings = [f"--config={key}={json.dumps(value)}" for key, value in overrides.items()]
    scenario = Scenario([config, context, *settings, *flags], storage, **more)
    as_json = json.dumps(asdict(scenario), default=str)
    done = subprocess.run(
        [*ISOLATED, sys.executable, "-m", "tests.cluster.scenario", folder, as_json],
        cwd=ROOT,
        env=os.environ | {"HOME": str(folder), "XDG_CONFIG_HOME": str(folder)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )
    lines = done.stdout.splitlines()
    log = "\n".join(line for line in lines if line.strip() and not line.startswith(SPINNERS))
    assert done.returncode == 0, log
    record = json.loads((folder / "record.json").read_text())
    trials = [Trial(**fields) for fields in record.pop("trials")]
    completed = all(trial.state == "STATE_COMPLETED" for trial in trials)
    assert (record["accepted"] and completed) == ok, log
    return Experiment(storage, log, trials=trials, **record)
