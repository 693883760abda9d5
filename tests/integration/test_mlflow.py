"""Tracking, against a real MLflow server on loopback."""

import os
import signal
import socket
import time
import urllib.request
from contextlib import suppress

import pytest

from detvis.urls import without_password
from tests.mlflow_server import server_command
from tests.support import last_weights, metric_lines, started, wait_until, weights


def listening():
    return socket.create_server(("127.0.0.1", 0))


@pytest.fixture
def server(tmp_path):
    with listening() as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"

    def answers():
        with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=1):
            return True

    with started(server_command(tmp_path, port)) as process:
        try:
            wait_until(answers, process)
            yield url
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def test_a_killed_and_resumed_run_is_one_mlflow_run(server, classifier, tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_TRACKING_URI", server)
    client, out, keys = MlflowClient(server), tmp_path / "run", {"scheduling_unit": 1}

    def runs():
        experiment = client.get_experiment_by_name("classifier-demo")
        return client.search_runs([experiment.experiment_id]) if experiment else []

    rarely = {"validate_every": 1000, "checkpoint_every": 1000}
    with started(classifier.command(out, keys, epochs=1000, **rarely)) as process:
        wait_until(lambda: any(run.data.metrics for run in runs()), process)
    logged = max(point.step for point in client.get_metric_history(runs()[0].info.run_id, "loss"))
    result = classifier.train(out, keys, slots=2, epochs=1000, max_batches=logged + 5, **rarely)

    (run,) = runs()
    assert run.info.status == "FINISHED"
    assert run.data.params["backbone"] == "test_efficientnet"
    assert run.data.metrics["val_accuracy"] == result.best["accuracy"]
    history = sorted(
        (point.step, point.value) for point in client.get_metric_history(run.info.run_id, "loss")
    )
    assert [step for step, _ in history] == list(range(1, logged + 6))
    assert history[-1][1] == metric_lines(out)[-2]["loss"]
    (tmp_path / "got").mkdir()
    client.download_artifacts(run.info.run_id, "model", str(tmp_path / "got"))
    assert weights(tmp_path / "got").equal(last_weights(result))


@pytest.mark.parametrize("silent", [False, True], ids=["refuses", "never answers"])
def test_a_server_that_is_down_leaves_training_alone(
    silent, classifier, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("detvis.runtime.tracking._SECONDS_FOR_METRICS", 1)
    with listening() as port:
        monkeypatch.setenv(
            "MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{port.getsockname()[1]}"
        )
        if not silent:
            port.close()

        assert classifier.train(tmp_path / "run").finished

    warnings = capsys.readouterr().err
    assert "MLflow did not take all of this run" in warnings
    assert "secret" not in warnings


def test_mlflow_gets_the_best_model_and_not_the_last(cyclegan, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/db")
    monkeypatch.chdir(tmp_path)
    keys = {"validate_every": 1, "epochs": 6, "lr": 0.02, "precision": "fp64"}
    run = cyclegan.train(tmp_path / "run", {"searcher.metric": "loss_real_D"}, **keys)

    (sent,) = tmp_path.glob("mlruns/*/*/artifacts")
    assert run.best["batches"] < run.steps.after
    assert weights(sent).equal(weights(run.folder.path))


@pytest.fixture
def sqlite_client(tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path}/db")
    monkeypatch.chdir(tmp_path)
    return MlflowClient(uri)


def test_failing_upload_blocks_neither_metrics_nor_the_final_status(
    sqlite_client, classifier, tmp_path, monkeypatch, capsys
):
    (tmp_path / "file").touch()
    experiment_id = sqlite_client.create_experiment("classifier-demo", f"{tmp_path}/file/artifacts")
    monkeypatch.setattr("detvis.runtime.outbox._RETRY_DELAY_SECONDS", 0)

    with classifier.trial(tmp_path) as trial:  # With no run directory, as on a cluster.
        tracker = trial.build_callbacks()["mlflow"]
        tracker.on_training_start()
        for step in range(1, 6):
            tracker.on_step_end(step)
            tracker.on_validation_end({"accuracy": step / 10})
        deadline = time.monotonic() + 60
        while tracker.uploads.calls:  # The retries are limited.
            assert time.monotonic() < deadline
            time.sleep(0.02)
        tracker.on_finished()
        tracker.on_trial_shutdown()

    (run,) = sqlite_client.search_runs([experiment_id])
    history = sqlite_client.get_metric_history(run.info.run_id, "val_accuracy")
    assert sorted(point.step for point in history) == [1, 2, 3, 4, 5]
    assert run.info.status == "FINISHED"
    assert "MLflow did not take all of this run" in capsys.readouterr().err


def test_deleted_experiment_is_replaced_by_a_numbered_one(sqlite_client, classifier, tmp_path):
    sqlite_client.delete_experiment(sqlite_client.create_experiment("classifier-demo"))

    result = classifier.train(tmp_path / "run", max_batches=1)

    experiment = sqlite_client.get_experiment_by_name("classifier-demo-2")
    (run,) = sqlite_client.search_runs([experiment.experiment_id])
    assert run.data.metrics["val_accuracy"] == result.best["accuracy"]


def test_credentials_are_taken_out_of_urls():
    text = "from https://me:p@ss@host/a.zip?token=1 and s3://bucket/b"

    assert without_password(text) == "from https://host/a.zip and s3://bucket/b"
