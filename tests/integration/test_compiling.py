"""Compiled regions compute what eager ones do, once for all sizes, or training goes on without."""

import itertools
import shutil

import pytest
import torch
import torch._inductor.config

import detvis
from detvis.nn import compiler
from detvis.training import tuning
from tests.support import first_step, last_weights, relative_error, shallow_resnets


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "torchinductor_")
    with torch._inductor.config.patch(compile_threads=1):  # A pool would import torch again.
        yield
    compiler._compiled.cache_clear()


@pytest.fixture
def backend(monkeypatch):
    """Replaces Inductor, and has `auto` compile as it would on a GPU."""

    def use(function):
        compile_ = torch.compile
        monkeypatch.setattr(tuning, "_is_worth_compiling", lambda *_: True)
        monkeypatch.setattr(
            torch, "compile", lambda f, dynamic, **_: compile_(f, dynamic=dynamic, backend=function)
        )

    return use


def test_a_compiled_step_matches_an_eager_one(tiny, tmp_path, tmp_path_factory, monkeypatch):
    # The models share Inductor's CPU feature checks and precompiled headers.
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache := tmp_path_factory.getbasetemp() / "inductor"))
    earlier_libraries = set(cache.rglob("*.so"))
    # Inductor compiles a shallow ResNet in half the time of the tiny EfficientNet.
    keys = {"backbone": "resnet18"} if tiny.model in ("retinanet", "faster_rcnn") else {}
    with shallow_resnets([1, 1, 1, 1]):
        losses, gradient = first_step(tiny, tmp_path, compile=True, **keys)
        expected_losses, expected = first_step(tiny, tmp_path, compile=False, **keys)

    assert set(cache.rglob("*.so")) > earlier_libraries
    assert not torch._dynamo.utils.counters["graph_break"]
    torch.testing.assert_close(losses, expected_losses, rtol=1e-5, atol=0)
    assert relative_error(gradient, expected) < 1e-3


@pytest.mark.parametrize("model", ["retinanet", "faster_rcnn"])
def test_more_canvases_need_no_more_graphs(model, backend, request, tmp_path):
    made, counts = [], {}
    backend(lambda graph, _: made.append(graph) or graph)
    keys = {"min_size": 320, "max_size": 480, "min_scale": 0.6, "scale_steps": 5}
    keys |= {"backbone": "resnet18"}
    with request.getfixturevalue(model).trial(
        tmp_path, compile=True, global_batch_size=2, **keys
    ) as trial:
        for step, batch in enumerate(itertools.islice(trial.build_training_data_loader(), 12)):
            trial.train_batch(batch, 0, step)
            counts[batch.images.shape] = counts.get(batch.images.shape, len(made))
        with torch.no_grad():
            trial.evaluate_batch(next(iter(trial.build_validation_data_loader())), 0)

    assert len(counts) >= 4
    # The small regions are compiled again at the first new height, and at the first new width.
    assert len(made) <= list(counts.values())[1] + 1


def failing(graph, _inputs):
    raise RuntimeError("no room on the disk")


def failing_backward(graph, inputs):
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(fw_compiler=lambda traced, _: traced, bw_compiler=failing)(graph, inputs)


def wrong(graph, _inputs):
    return lambda *inputs: [3 * output for output in graph(*inputs)]


@pytest.mark.parametrize(
    ("broken", "reason"),
    [(failing, "no room on the disk"), (failing_backward, "no room"), (wrong, "is off by")],
)
def test_auto_goes_on_without_a_compiler_that_fails(
    broken, reason, backend, classifier, tmp_path, capsys
):
    expected = last_weights(classifier.train(tmp_path / "eager", norm="batch"))
    backend(broken)
    capsys.readouterr()

    classifier.train(tmp_path / "run", compile="auto", norm="batch", max_batches=4)
    first = capsys.readouterr()
    result = classifier.train(tmp_path / "run", compile="auto", norm="batch")

    assert "to be compiled" in first.out
    assert "Compiled in" not in first.out
    (line,) = (line for line in first.err.splitlines() if "without compiling" in line)
    assert reason in line
    assert "not compiled" in capsys.readouterr().out
    assert last_weights(result).equal(expected)


def test_auto_says_when_it_has_compiled_and_trains_each_batch_once(
    backend, cyclegan, tmp_path, capsys
):
    keys = {"precision": "fp64", "max_batches": 4}
    expected = last_weights(cyclegan.train(tmp_path / "eager", **keys))
    backend("eager")

    result = cyclegan.train(tmp_path / "run", compile="auto", **keys)

    assert "Compiled in" in capsys.readouterr().out
    assert relative_error(last_weights(result), expected) < 1e-9


COMPILED_TRIAL = """
import functools, torch
import model_def
from detvis.nn import compiler
from detvis.training import tuning
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

def note(events, bucket):
    events.append("bucket")
    return allreduce_hook(None, bucket)

class Compiled(model_def.RetinaNetTrial):
    def __init__(self, context):
        tuning._is_worth_compiling = lambda *_: True
        torch.compile = functools.partial(torch.compile, backend="aot_eager")
        compiler._OPTIONS = None
        super().__init__(context)
        self.events = []
        self.model.register_comm_hook(self.events, note)
        self.network.backbone.body.maxpool.register_forward_hook(self.watch)

    def watch(self, _layer, _inputs, output):
        if output.requires_grad:
            output.register_hook(lambda _: self.events.append("stem"))

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.events.clear()
        reported = super().train_batch(batch, epoch_idx, batch_idx)
        assert self.stepper.tuning.compile and torch._dynamo.utils.counters["stats"]
        assert batch_idx == 0 or self.events.index("stem") >= 2, self.events
        return reported
"""


def test_compiled_slots_exchange_during_the_backward_pass_and_train_the_same(retinanet, tmp_path):
    (tmp_path / "compiled.py").write_text(COMPILED_TRIAL)
    keys = {"backbone": "resnet18", "min_scale": 1, "precision": "fp64"}
    early = last_weights(retinanet.train(tmp_path / "eager", max_batches=1, **keys))
    expected = last_weights(retinanet.train(tmp_path / "eager", max_batches=2, **keys))
    more = {"entrypoint": "compiled:Compiled"}
    settings = retinanet.overrides(more, compile="auto", max_batches=2, **keys)

    config = shutil.copy(retinanet.config, tmp_path)
    found = last_weights(detvis.train(config, settings, slots=2, out=tmp_path / "run"))

    assert relative_error(found - early, expected - early) < 1e-6
