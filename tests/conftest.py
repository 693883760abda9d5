import functools
import gc
import os
import shutil

# Two test processes share the cores, and sums come out the same only on equal thread counts.
os.environ["OMP_NUM_THREADS"] = "1"
# Each test has a cache folder of its own, and pretrained weights are fetched once for all.
os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
# With it, each process that a test starts would compile the sources of an image's torch again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Its import would ask PyPI for a newer version.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.path.join(os.path.dirname(__file__), "startup"), os.getenv("PYTHONPATH")])
)

import pytest
import torch
from hypothesis import settings

from detvis.sources import shapes
from tests.support import ROOT, TINY, Tiny, unavailable

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests marked long")


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(config, items):
    for item in items:
        is_integration = item.path.is_relative_to(ROOT / "tests/integration")
        if is_integration and not item.get_closest_marker("core"):
            item.add_marker("slow")
    if not config.getoption("--long"):
        items[:] = [item for item in items if not item.get_closest_marker("long")]


def pytest_collection_finish():
    gc.freeze()  # Each full collection would scan the imported libraries again.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def private_machine(request, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    if not request.node.get_closest_marker("gpu"):  # Slots are CPU processes, on any machine.
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    else:  # Most of the GPU kernels are for ResNets.
        for model in ("retinanet", "faster_rcnn"):
            monkeypatch.setitem(TINY[model], "hyperparameters.backbone", "resnet18")
    yield
    shutil.rmtree(tmp_path, ignore_errors=True)  # Checkpoints add up to many gigabytes.


@pytest.fixture(scope="session")
def shared():
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        unavailable("needs the real data sets in ../shared")
    return folder


@pytest.fixture(scope="session")
def retinanet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detection")
    shapes.write_detection(folder, train=10, validation=3)
    return Tiny("retinanet", folder)


@pytest.fixture(scope="session")
def faster_rcnn(retinanet):
    return Tiny("faster_rcnn", retinanet.source)


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classification")
    shapes.write_classification(folder, train=10, validation=3)
    return Tiny("classifier", folder)


@pytest.fixture(scope="session")
def cyclegan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("translation")
    shapes.write_translation(folder, train=10, validation=1)
    return Tiny("cyclegan", folder)


@pytest.fixture(scope="session", params=TINY)
def tiny(request):
    """Each trial in turn. A trial that is added to TINY gets the tests of every promise."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def boxes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("boxes")
    shapes.write_detection(folder, train=40, validation=12)
    return folder


@pytest.fixture(scope="session")
def trained(request, boxes, tmp_path_factory):
    """A run of the named model, made once. The detectors have learnt enough to find something."""

    @functools.cache
    def run(model):
        out = tmp_path_factory.mktemp(model)
        if model in ("cyclegan", "classifier"):
            return request.getfixturevalue(model).train(out)
        is_retinanet = model == "retinanet"
        keys = {"min_scale": 1, "lr": 0.002 if is_retinanet else 0.001, "upscale": is_retinanet}
        return Tiny(model, boxes).train(out, **keys)

    return run
