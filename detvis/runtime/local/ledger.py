"""A search's folder: a run folder for each trial, and `search.json` to say how each ended."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from detvis.errors import UserError
from detvis.system.files import json_object, write_atomically

LEDGER_FILE = "search.json"


@dataclass
class SearchTrial:
    number: int  # from 1
    chosen: dict[str, Any]
    state: Literal["running", "completed", "stopped", "failed"] = "running"
    # The searcher's metric at each rung that the trial reached.
    at_rungs: list[float] = field(default_factory=list)
    best: float | None = None
    epochs: float = 0
    error: str | None = None


class Ledger:
    def __init__(self, folder: Path, identity: dict[str, Any]) -> None:
        """`identity` holds, by key, all that may not change when the search is resumed."""
        self.folder = folder
        self.identity = json.loads(json.dumps(identity, default=str))
        self.trials: list[SearchTrial] = []
        self.data: str | None = None
        if saved := json_object(folder / LEDGER_FILE):
            self.trials = [SearchTrial(**entry) for entry in saved["trials"]]
            self.data = saved.get("data")
            self._require_same(saved["identity"])
        elif self.has_results():
            raise UserError(
                f"{folder / LEDGER_FILE} is missing or damaged, so the search cannot resume. Its "
                "trials' models are still there. Give a new --out."
            )

    def has_results(self) -> bool:
        return any(any(self.folder.glob(f"trials/*/{name}/*")) for name in ("checkpoints", "model"))

    def require_data(self, digest: str) -> None:
        """Trials on different data cannot be ranked together."""
        if self.data not in (None, digest) and self.has_results():
            raise UserError(
                f"The images or labels in data.source are not those that the search in "
                f"{self.folder} began with. Go back to those to resume, or give a new --out."
            )
        self.data = digest

    def run_folder(self, trial: SearchTrial) -> Path:
        return self.folder / "trials" / f"{trial.number:03}"

    def save(self) -> None:
        document = {
            "identity": self.identity,
            "data": self.data,
            "trials": list(map(asdict, self.trials)),
        }
        write_atomically(self.folder / LEDGER_FILE, json.dumps(document, indent=1).encode())

    def ranked(self, smaller_is_better: bool) -> list[SearchTrial]:
        """By each trial's best validation, as a master ranks them. Failed ones come last."""
        sign = 1 if smaller_is_better else -1

        def order(trial: SearchTrial) -> tuple[bool, float, float]:
            return (
                trial.state == "failed" or trial.best is None,
                sign * (trial.best or 0),
                -trial.epochs,
            )

        return sorted(self.trials, key=order)

    def _require_same(self, earlier: dict[str, Any]) -> None:
        for key in sorted(earlier.keys() | self.identity.keys()):
            was, now = earlier.get(key), self.identity.get(key)
            # An entrypoint ends with the trial. What starts it does not change the result.
            is_same_trial = key == "entrypoint" and str(was).split()[-1:] == str(now).split()[-1:]
            if was != now and not is_same_trial:
                raise UserError(
                    f"The search in {self.folder} has {key} {json.dumps(was)}, and the config now "
                    f"says {json.dumps(now)}. Change it back to resume, or give a new --out."
                )
