"""Which trials `cuda_graphs: auto` may capture.

A CUDA graph runs no Python, so it holds every Python value constant. The shipped trials take all
that varies from the batch. Users edit `model_def.py`, so the code identifies them, not the name.
"""

import hashlib
import inspect
from collections.abc import Iterable

from detvis.system.code_identity import hash_source

# After editing a shipped trial, check that rule and update its digest. A test prints it.
SHIPPED_DIGESTS = {
    "SupervisedTrial": "371fef8ac70bdb38",
    "DetectorTrial": "bc5f34d3286d9492",
    "RetinaNetTrial": "b3385921fd3bed84",
    "FasterRCNNTrial": "90800ea27f45b321",
    "ClassifierTrial": "4f972f8bd0c77502",
    "CycleGANTrial": "95dd4447e2710e73",
}


def hash_trial_class(trial_class: type) -> str:
    methods = (member for member in vars(trial_class).values() if inspect.isfunction(member))
    text = " ".join(f"{method.__name__} {hash_source(method)}" for method in methods)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def are_unedited(trial_classes: Iterable[type]) -> bool:
    return all(SHIPPED_DIGESTS.get(cls.__name__) == hash_trial_class(cls) for cls in trial_classes)
