"""A stand-in for the REST calls that a Determined master answers."""

import base64
import io
import json
import re
import shutil
import sys
import tarfile
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote

from tests.cluster import expconf, recorded
from tests.cluster.searcher import Halving, draws

USER = {"id": 1, "username": "determined", "admin": True, "active": True}
EXPERIMENT_ID = 7
FIRST_TRIAL_ID = 11
# Containers get this DET_USER_TOKEN, as they would 7 days after the submission.
EXPIRED_TOKEN = "expired"
# So that one look right after a validation is too early.
_SECONDS_TO_DECIDE = 0.05


@dataclass
class Trial:
    id: int
    hparams: dict
    state: str = "STATE_ACTIVE"
    restarts: int = 0
    # One list for each allocation, with each node's exit code.
    exit_codes: list = field(default_factory=list)
    metrics: list = field(default_factory=list)
    checkpoints: list = field(default_factory=list)
    # The checkpoints that it has reported to use for inference.
    source_uuids: list = field(default_factory=list)
    # How often the trial has asked for its own state.
    looks: int = 0


class HttpError(Exception):
    """Its arguments are the status and the message."""


class Master(ThreadingHTTPServer):
    """It serves one experiment, whose trials run one after the other."""

    daemon_threads = True

    def __init__(self, storage, on_experiment=None, failed_looks=0):
        """With `failed_looks`, it hangs up so many times on a trial that has validated."""
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.storage = storage
        self.on_experiment = on_experiment
        self.failed_looks = failed_looks
        self.state = "STATE_ACTIVE"
        self.text, self.config, self.halving, self.tensorboard = "", {}, None, None
        self.files, self.trials = [], []
        # The UUIDs of the versions of each registered model.
        self.models = {}
        # Where clients are told to find the storage. Otherwise they download through the master.
        self.storage_host_path = storage
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *arguments):
        if not isinstance(sys.exc_info()[1], ConnectionError):  # A container has ended.
            super().handle_error(*arguments)

    def start_allocation(self, trial, slots_by_node, interrupt):
        """`interrupt`, if given, is called at the trial's first progress report."""
        self.trial, self.slots_by_node, self.interrupt = trial, slots_by_node, interrupt
        self.preempted = threading.Event()
        self.acknowledged = False
        self.gathered, self.gather_barrier = [], threading.Barrier(len(slots_by_node))

    def collect_garbage(self):
        """Apply the `save_*` policy, as a master does when an experiment ends."""
        policy, searcher = self.config["checkpoint_storage"], self.config["searcher"]
        sign, scores, retained = 1 if searcher["smaller_is_better"] else -1, {}, set()
        for trial in self.trials:
            validations = [line for line in trial.metrics if line["group"] == "validation"]
            by_step = {line["steps"]: line[searcher["metric"]] for line in validations}
            steps = {entry["uuid"]: entry["steps_completed"] for entry in trial.checkpoints}
            validated = [uuid for uuid, step in steps.items() if step in by_step]
            scores |= {uuid: sign * float(by_step[steps[uuid]]) for uuid in validated}
            retained.update(sorted(validated, key=scores.get)[: policy["save_trial_best"]])
            latest_steps = sorted(steps.values(), reverse=True)[: policy["save_trial_latest"]]
            retained.update(uuid for uuid, step in steps.items() if step in latest_steps)
        retained.update(sorted(scores, key=scores.get)[: policy["save_experiment_best"]])
        for entry in (entry for trial in self.trials for entry in trial.checkpoints):
            if entry["uuid"] not in retained:
                shutil.rmtree(self.storage / entry["uuid"], ignore_errors=True)

    def answer(self, method, url, body, authorization):
        """The reply, or None for 404."""
        path, _, query = url.partition("?")
        is_download = path.startswith("/checkpoints/")  # It does not accept a task's token.
        if authorization == f"Bearer {EXPIRED_TOKEN}" or (is_download and not authorization):
            raise HttpError(401, "invalid credentials")
        if ":" in unquote(path.rpartition("/")[2]):
            raise HttpError(501, "Not Implemented")
        if is_download:
            with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
                archive.add(self.storage / path.rpartition("/")[2], ".")
            return packed.getvalue()
        if method == "GET" and path.startswith(("/api/v1/checkpoints/", "/api/v1/models/")):
            return self._stored(*map(unquote, path.split("/")[3:]))
        route = re.sub(r"/[a-z-]*\d[\d.-]*(?=/|$)", "/ID", path.removeprefix("/api/v1"))
        match method, route:
            case "GET", "/info":
                return {"version": "0.38.1", "cluster_id": "stand-in"}
            case ("POST", "/auth/login") | ("GET", "/me"):
                return {"token": "token", "user": USER}
            case "POST", "/experiments":
                return self._create(body)
            case "POST", "/experiments/continue":
                return self._continue(body["overrideConfig"])
            case "GET", "/models":
                (text,) = parse_qs(query)["name"]
                names = [name for name in self.models if text.lower() in name.lower()]
                models = [self._stored("models", name)["model"] for name in names]
                return {
                    "models": models,
                    "pagination": {"endIndex": len(names), "total": len(names)},
                }
            case "POST", "/trial-source-info":
                self.trial.source_uuids.append(body["trialSourceInfo"]["checkpointUuid"])
                return body["trialSourceInfo"]
            case "POST", "/allocations/ID/all_gather":
                self.gathered.append(body["data"])
                self.gather_barrier.wait()
                return {"data": self.gathered}
            case "POST", "/tensorboards":
                return self._launch_tensorboard(body)
            case "GET", "/experiments/ID":
                return self._experiment()
            case "GET", "/experiments/ID/trials":
                return {"trials": [], "pagination": {}}
            case "GET", "/experiments/ID/searcher/best_searcher_validation_metric":
                return self._best_metric()
            case "GET", "/tasks/ID/context_directory":
                return {"b64Tgz": self._context_archive()}
            case "GET", "/allocations/ID/resources/ID/rendezvous":
                rank = int(path.split("/")[-2].removeprefix("node-"))
                # After the chief they are in the order of container IDs, which are random.
                slots = [self.slots_by_node[0], *reversed(self.slots_by_node[1:])]
                addresses = ["127.0.0.1"] * len(slots)
                return {"rendezvousInfo": {"addresses": addresses, "rank": rank, "slots": slots}}
            case "GET", "/trials/ID":
                return self._trial() if path.endswith(f"/{self.trial.id}") else None
            case "POST", "/trials/ID/metrics":
                return self._take_metrics(body["group"], body["metrics"])
            case "POST", "/trials/ID/progress":
                interrupt, self.interrupt = self.interrupt, None
                if interrupt:
                    interrupt()
                    time.sleep(1)  # The trial waits for this reply, while the news reaches it.
                return {}
            case "POST", "/checkpoints":
                if any(body["uuid"] == known["uuid"] for known in self.trial.checkpoints):
                    raise expconf.Refused("a checkpoint has this UUID already")
                entry = {"uuid": body["uuid"], "resources": body["resources"], **body["metadata"]}
                self.trial.checkpoints.append(entry)
                return {}
            case "GET", "/allocations/ID/signals/preemption":
                return {"preempt": self.preempted.wait(0.5)}
            case "POST", "/allocations/ID/signals/ack_preemption":
                self.acknowledged = True
                return {}
            case "POST", (
                "/allocations/ID/acceleratorData" | "/runs/start" | "/trials/ID/runner/metadata"
            ):
                return {}
        return None

    def _stored(self, kind, name, *rest):
        """A checkpoint in the storage, a registered model, its latest version, or one by number."""
        version = recorded.reply("models/shapes/versions/1")["modelVersion"]
        host_path = str(self.storage_host_path)
        storage = {"type": "shared_fs", "host_path": host_path, "storage_path": None}
        version["checkpoint"]["training"]["experimentConfig"]["checkpoint_storage"] = storage
        if kind == "checkpoints":
            found = {"checkpoint": version["checkpoint"] | {"uuid": name}}
            return found if (self.storage / name).is_dir() else None
        if name not in self.models:
            return None
        model = version["model"] | {"name": name}
        versions = {
            str(n): version | {"version": n, "checkpoint": version["checkpoint"] | {"uuid": uuid}}
            for n, uuid in enumerate(self.models[name], 1)
        }
        if len(rest) == 2:
            return {"modelVersion": versions[rest[1]]} if rest[1] in versions else None
        listed = {"modelVersions": [*versions.values()][-1:], "pagination": {}}
        return {"model": model} | (listed if rest else {})

    def _create(self, request):
        config = expconf.accept(request["config"], self.storage)
        if not request.get("validateOnly"):
            self.text, self.config = request["config"], config
            self.files = request["modelDefinition"]
            self.trials = [Trial(*pair) for pair in enumerate(draws(config), FIRST_TRIAL_ID)]
            if config["searcher"]["name"] in ("async_halving", "adaptive_asha"):
                self.halving = Halving(config["searcher"])
            self.on_experiment()
        return self._experiment()

    def _continue(self, override_text):
        self.config = expconf.merge(self.config, expconf.parse(override_text))
        self.state = self.trial.state = "STATE_ACTIVE"
        self.on_experiment()
        return self._experiment()

    def _launch_tensorboard(self, request):
        self.tensorboard = request
        texts = ("description", "id", "jobId", "resourcePool", "startTime", "username")
        task = dict.fromkeys(texts, "") | {"state": "STATE_QUEUED", "workspaceId": 1}
        return {"tensorboard": task, "config": {}}

    def _experiment(self):
        reply = recorded.reply("experiments/1") | {"config": self.config}
        reply["experiment"] |= {
            "id": EXPERIMENT_ID,
            "state": self.state,
            "config": self.config,
            "originalConfig": self.text,
        }
        return reply

    def _trial(self):
        trial, shown = self.trial, recorded.reply("trials/1")["trial"]
        steps = [line["steps"] for line in trial.metrics if line["group"] == "validation"]
        trial.looks += 1
        if steps and self.failed_looks:
            self.failed_looks -= 1
            raise ConnectionAbortedError
        latest = shown["latestValidation"] | {"totalBatches": steps[-1]} if steps else None
        own = {"id": trial.id, "experimentId": EXPERIMENT_ID, "restarts": trial.restarts}
        return {"trial": shown | own | {"state": trial.state, "latestValidation": latest}}

    def _take_metrics(self, group, report):
        trial, values = self.trial, report["metrics"]["avgMetrics"]
        if group == "validation" and self.halving and trial.state == "STATE_ACTIVE":
            if not isinstance(values[self.config["searcher"]["metric"]], int | float):
                raise expconf.Refused("the searcher's metric is no number")
            time.sleep(_SECONDS_TO_DECIDE)
            if self.halving.stops(trial.id, values):
                trial.state = "STATE_STOPPING_COMPLETED"  # It sends no signal.
        trial.metrics.append({"group": group, "steps": report["stepsCompleted"]} | values)
        return {}

    def _best_metric(self):
        searcher = self.config["searcher"]
        lines = [line for trial in self.trials for line in trial.metrics]
        scores = [line[searcher["metric"]] for line in lines if line["group"] == "validation"]
        best = min if searcher["smaller_is_better"] else max
        return {"metric": best(scores)} if scores else None

    def _context_archive(self):
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz") as archive:
            for file in self.files:
                content = base64.b64decode(file["content"])
                entry = tarfile.TarInfo(file["path"])
                entry.type, entry.mode, entry.size = bytes([file["type"]]), 0o755, len(content)
                entry.mtime = int(file["mtime"])
                archive.addfile(entry, io.BytesIO(content))
        return base64.b64encode(packed.getvalue()).decode()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = self.command, self.path, json.loads(body or "{}"), self.headers["Authorization"]
        try:
            reply = self.server.answer(*request)
            status = 404 if reply is None else 200
        except expconf.Refused as refusal:
            status, reply = 400, {"error": {"error": str(refusal)}}
        except HttpError as error:
            status, reply = error.args[0], {"error": {"error": error.args[1]}}
        except ConnectionAbortedError:
            return
        content = reply if isinstance(reply, bytes) else json.dumps(reply or {}).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET

    def log_message(self, *_):
        pass
