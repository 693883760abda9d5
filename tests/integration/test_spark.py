"""From a real local Spark to training, with no JVM after the one call."""

import pickle
import shutil
import subprocess
import sys

import pytest

import detvis
from tests.support import last_weights, unavailable

WITHOUT_SPARK = """
import pickle, sys
sys.modules["pyspark"] = None
source = pickle.load(sys.stdin.buffer)
loader = source.loader(4, num_workers=1, multiprocessing_context="spawn")
print(sum(len(labels) for _, labels in loader))
"""


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    if not shutil.which("java"):
        unavailable("needs Java")
    from pyspark.sql import SparkSession

    options = {
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.host": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        with SparkSession.builder.master("local[1]").config(map=options).getOrCreate() as session:
            yield session


def test_a_frame_is_trained_on_searched_over_loaded_and_deleted(spark, classifier, tmp_path):
    from pyspark.sql import functions

    photos = shutil.copytree(classifier.source / "train", tmp_path / "my photos")
    next(photos.rglob("*.jpg")).rename(photos / "disc" / "a b%20é.jpg")
    frame = spark.read.format("binaryFile").load(f"{photos}/*").repartition(3)
    frame = frame.withColumn("the.kind", functions.regexp_extract("path", r"(\w+)/[^/]*$", 1))

    source = detvis.from_spark(frame, cache_dir=tmp_path / "a cache")

    expected = classifier.train(tmp_path / "folders", {"data.source": photos}, epochs=1)
    shutil.rmtree(photos)
    trained = classifier.train(tmp_path / "spark", {"data.source": source}, epochs=1)
    assert last_weights(trained).equal(last_weights(expected))

    grid = {"searcher.name": "grid", "data.source": source}
    lr = {"type": "categorical", "vals": [1e-4, 1e-3]}
    overrides = classifier.overrides(grid, lr=lr, epochs=1)
    found = detvis.search(classifier.config, overrides, out=tmp_path / "search")
    assert [trial.state for trial in found.trials] == ["completed"] * 2

    images, labels = next(iter(source.loader(10)))
    assert images.shape == (10, 3, 224, 224)
    assert source.dataset().classes == ["disc", "square", "triangle"]
    assert set(labels.tolist()) == {0, 1, 2}
    command = [sys.executable, "-c", WITHOUT_SPARK]
    assert subprocess.check_output(command, input=pickle.dumps(source)).strip() == b"10"

    source.delete()
    assert not list((tmp_path / "a cache").iterdir())
    assert not list((tmp_path / "cache").rglob("images.bin"))

    with pytest.raises(detvis.UserError, match="no clear label column"):
        detvis.from_spark(frame.drop("the.kind"))
