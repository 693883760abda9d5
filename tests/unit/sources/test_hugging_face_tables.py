"""Parquet as Hugging Face writes it: class lists, configs, and rows with only a path."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from detvis import UserError
from detvis.settings import ClassifierData
from detvis.sources.classification import load_classification
from tests.exports import noise
from tests.unit.sources.test_class_resolution import count_labels, load_classifier_splits

CARD = """---
configs:
- config_name: raw
  data_files: [{split: train, path: a.*}]
- config_name: cropped
  data_files: b.parquet
---
# Birds
"""


@pytest.fixture
def write_table(tmp_path):
    def write(name, class_names=("tern", "gull"), encode=lambda file: (file.read_bytes(), None)):
        labels = list(range(len(class_names))) * 4
        directory = tmp_path / "images" / name.replace("/", "_")
        files = [noise(directory / f"{n}.png") for n in range(len(labels))]
        images = [dict(zip(("bytes", "path"), encode(file), strict=True)) for file in files]
        features = {"info": {"features": {"label": {"names": class_names}}}}
        table = pa.table({"image": images, "label": labels})
        path = tmp_path / "set" / f"{name}.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(features)}), path)
        return path

    return write


def test_read_table_requires_classes_key_when_two_ids_share_a_name(write_table):
    source = write_table("birds", ["tern", "kite", "gull", "kite"])

    with pytest.raises(UserError, match=r"ids 1, 3 .*'kite'.*data\.classes"):
        load_classifier_splits(source)
    splits = load_classifier_splits(source, classes={"kite#3": "toy"})
    assert splits.classes == ((0, "tern"), (1, "kite"), (2, "gull"), (3, "toy"))
    assert count_labels(load_classifier_splits(source, reader_version=2))["kite"] == 8


def test_read_table_gives_distinct_ids_when_splits_have_different_class_lists(write_table):
    write_table("train", ["auk", "gull", "tern"])
    source = write_table("validation", ["gull", "tern"]).parent

    splits = load_classifier_splits(source)

    assert splits.classes == ((0, "auk"), (1, "gull"), (2, "tern"))
    assert count_labels(splits) == {"auk": 4, "gull": 8, "tern": 8}


@pytest.mark.parametrize(
    ("names", "second_classes", "card", "expected"),
    [
        (["raw/train", "cropped/train"], ["tern", "gull"], "", "cropped, raw"),
        (["a", "b"], ["tern", "gull"], CARD, "raw, cropped"),
        (["a", "b"], ["oak", "elm"], "", "a.parquet, b.parquet"),
        (["a-train-0-of-1", "b-train-0-of-1"], ["tern", "gull"], "", "a-train, b-train"),
    ],
)
def test_read_table_names_the_subsets_when_there_are_several(
    names, second_classes, card, expected, write_table, tmp_path
):
    files = [write_table(names[0]), write_table(names[1], second_classes)]
    (tmp_path / "set/README.md").write_text(card)

    with pytest.raises(UserError, match=rf"several subsets: {expected}\. Set data\.source"):
        load_classifier_splits(tmp_path / "set")
    listed = load_classification(ClassifierData(source=list(map(str, files))))
    assert count_labels(listed).total() == 16
    assert count_labels(load_classifier_splits(tmp_path / "set", reader_version=2)).total() == 16


@pytest.mark.parametrize(
    ("names", "card"),
    [
        (["data/train-0-of-2", "data/train-1-of-2", "data/validation-0-of-1"], "---\n[broken\n---"),
        (["train/shard_0/a", "train/shard_1/a", "val/a"], ""),
        (["x/a", "y/a", "y/b"], "---\nconfigs: [{config_name: all, data_files: '*/*'}]\n---"),
    ],
)
def test_read_table_merges_the_shards_of_one_subset(names, card, write_table, tmp_path):
    for name in names:
        write_table(name)
    (tmp_path / "set/README.md").write_text(card)

    assert count_labels(load_classifier_splits(tmp_path / "set")) == {"tern": 12, "gull": 12}


@pytest.mark.parametrize(
    "encode",
    [
        lambda file: (None, str(file)),
        lambda file: (None, f"../images/birds/{file.name}"),
        lambda file: (None, f"C:\\Users\\ann\\birds\\{file.name}"),
        lambda file: (file.read_bytes() if file.stem < "4" else None, str(file)),
    ],
)
def test_read_table_reads_the_file_when_a_row_has_only_a_path(encode, write_table):
    expected = load_classifier_splits(
        write_table("birds", encode=lambda f: (f.read_bytes(), f.name))
    )

    splits = load_classifier_splits(write_table("birds", encode=encode))

    assert splits.content_digests() == expected.content_digests()
    assert splits.train.read(0).equal(expected.train.read(0))


def test_read_table_names_the_path_when_its_file_is_missing(write_table):
    source = write_table("birds", encode=lambda file: (None, f"gone/x{file.name}"))

    with pytest.raises(UserError, match=r"a path and no image bytes, and gone/x0\.png is missing"):
        load_classifier_splits(source)
