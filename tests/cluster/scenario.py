"""Plays one experiment: the real `det` CLI, the stand-in master, and a container for each node.

It runs in a network namespace that has loopback alone, as Determined's chief listens on every
interface. Arguments: a folder for the results, and the `Scenario` as JSON.
"""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tests.cluster.containers import Container, environment_of, make_image, wait_for
from tests.cluster.master import EXPERIMENT_ID, Master

CREDENTIALS = {"DET_USER": "determined", "DET_PASS": "Stand-in-password-1"}
DET = Path(sys.executable).with_name("det")


@dataclass
class Scenario:
    arguments: list
    storage: str
    image: str | None = None
    # The slots by node of a trial's first allocations. All but the last are interrupted.
    allocations: list | None = None
    # "preempt"; or "terminate" or "kill", which the last node's container gets.
    interruption: str = "preempt"
    failed_looks: int = 0
    # The latest checkpoint's UUID for each trial of earlier experiments, by its id.
    earlier_trials: dict = field(default_factory=dict)
    models: dict = field(default_factory=dict)
    # The arguments of a `det experiment continue` that follows the experiment's end.
    continue_arguments: list | None = None
    # Servers that the trials may call: a command for each port.
    services: dict = field(default_factory=dict)


class Cluster:
    def __init__(self, folder, scenario):
        self.folder, self.scenario = folder, scenario
        self.image = Path(scenario.image, "bin") if scenario.image else make_image(folder / "image")
        self.scheduler = None
        self.master = Master(Path(scenario.storage), self._start_scheduler, scenario.failed_looks)
        self.master.models = scenario.models

    def run_command(self, *arguments):
        """Run `det experiment`, wait for the trials that it starts, and return its exit status."""
        command = [DET, "-m", self.master.url, "experiment", *arguments]
        status = subprocess.run(command, env=os.environ | CREDENTIALS).returncode
        if self.scheduler:
            self.scheduler.join()
        return status

    def _start_scheduler(self):
        self.scheduler = threading.Thread(target=self._run_trials)
        self.scheduler.start()

    def _run_trials(self):
        for trial in self.master.trials:
            while trial.state == "STATE_ACTIVE":
                log = []
                trial.exit_codes.append(self._run_allocation(trial, log))
                trial.state = self._state_after(trial, log)
        completed = any(trial.state == "STATE_COMPLETED" for trial in self.master.trials)
        self.master.state = "STATE_COMPLETED" if completed else "STATE_CANCELED"
        self.master.collect_garbage()

    def _run_allocation(self, trial, log):
        master, containers = self.master, []
        planned = self.scenario.allocations or [[master.config["resources"]["slots_per_trial"]]]
        slots_by_node, *later = planned[len(trial.exit_codes) :] or planned[-1:]

        def interrupt():
            if self.scenario.interruption == "preempt":
                master.preempted.set()
            else:
                getattr(containers[-1], self.scenario.interruption)()

        master.start_allocation(trial, slots_by_node, interrupt if later else None)
        environment = environment_of(master, trial, self._start_of(trial), self.folder, self.image)
        containers += [Container(*node, environment, log) for node in enumerate(slots_by_node)]
        return wait_for(containers)

    def _start_of(self, trial):
        if trial.checkpoints:
            return trial.checkpoints[-1]
        searcher = self.master.config["searcher"]
        of_trial = self.scenario.earlier_trials.get(str(searcher["source_trial_id"]))
        source = searcher["source_checkpoint_uuid"] or of_trial
        return {"uuid": source} if source else {}

    def _state_after(self, trial, log):
        config, is_stopping = self.master.config, trial.state == "STATE_STOPPING_COMPLETED"
        if not any(trial.exit_codes[-1]):
            goes_on = self.master.acknowledged and not is_stopping
            return "STATE_ACTIVE" if goes_on else "STATE_COMPLETED"
        policies = [
            policy for policy in config["log_policies"] if policy.get("action") == "cancel_retries"
        ]
        cancelled = any(re.search(policy["pattern"], line) for policy in policies for line in log)
        if is_stopping or cancelled or trial.restarts == config["max_restarts"]:
            return "STATE_ERROR"
        trial.restarts += 1
        return "STATE_ACTIVE"


def start_services(services):
    """They end with the scenario's namespace."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    started = {port: subprocess.Popen(command, **quiet) for port, command in services.items()}
    for port, process in started.items():
        while not _listens(int(port)):
            assert process.poll() is None, process.args
            time.sleep(0.1)


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def play(folder, scenario):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    start_services(scenario.services)
    cluster = Cluster(folder, scenario)
    status = cluster.run_command("create", *scenario.arguments)
    if scenario.continue_arguments:
        status |= cluster.run_command("continue", str(EXPERIMENT_ID), *scenario.continue_arguments)
    record = {
        "accepted": status == 0,
        "files": [file["path"] for file in cluster.master.files],
        "trials": list(map(asdict, cluster.master.trials)),
    }
    (folder / "record.json").write_text(json.dumps(record))


if __name__ == "__main__":
    play(Path(sys.argv[1]), Scenario(**json.loads(sys.argv[2])))
