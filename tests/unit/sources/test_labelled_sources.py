"""Class folders, Parquet and Delta tables end in the same records."""

import json
import shutil
import struct
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from zmq.utils import z85

from detvis import UserError
from detvis.images import read_image
from detvis.settings import ClassifierData
from detvis.sources import shapes
from detvis.sources.classification import load_classification
from tests.support import last_weights, metric_lines, optional

deltalake = optional("deltalake")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classes")
    shapes.write_classification(folder, train=24, validation=6)
    return folder


def load(source, **keys):
    return load_classification(ClassifierData(source=str(source), **keys))


def rows_of(folder):
    files = sorted(folder.rglob("*.jpg"))
    return [{"path": f"file:{f}", "content": f.read_bytes(), "label": f.parent.name} for f in files]


def write(path, rows, metadata=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows, metadata=metadata), path, **options)
    return path


def seen(splits):
    """All that a trial gets."""
    return [
        [
            (split.classes[label].name, read_image(split.file(i)).sum().item())
            for i, label in enumerate(split.labels)
        ]
        for split in (splits.train, splits.validation)
    ]


def count(splits):
    return len(splits.train) + len(splits.validation)


def test_folders_and_parquet_train_the_same_model(classifier, folders, tmp_path):
    write(tmp_path / "t.parquet", rows_of(folders / "train")[::-1], row_group_size=100)
    runs = [
        classifier.train(
            tmp_path / name, {"data.source": source, "data.n_cpu": 1}, slots=2, epochs=1
        )
        for name, source in (("a", folders / "train"), ("b", tmp_path / "t.parquet"))
    ]

    assert last_weights(runs[0]).equal(last_weights(runs[1]))
    assert metric_lines(tmp_path / "a") == metric_lines(tmp_path / "b")


@settings(max_examples=10)
@given(st.randoms(), st.integers(1, 7), st.integers(1, 30), st.booleans())
def test_the_layout_of_a_table_does_not_matter(folders, tmp_path_factory, rng, files, group, hive):
    table, rows = tmp_path_factory.mktemp("table"), rows_of(folders / "train")
    rng.shuffle(rows)
    parts = {}
    for row in rows:
        folder = f"label={row.pop('label')}" if hive else ""
        parts.setdefault(table / folder / f"part-{rng.randrange(files)}.parquet", []).append(row)
    for path, some in parts.items():
        write(path, some, row_group_size=group)
    write(table / "_temporary" / "0" / "part-9.parquet", rows)
    (table / "_SUCCESS").touch()

    ours = load(table, downloaded_path=str(tmp_path_factory.mktemp("node")))
    assert seen(ours) == seen(load(folders / "train"))
    assert ours.digest() == load(folders / "train").digest()


def test_a_hugging_face_export_keeps_its_splits_names_and_ids(folders, tmp_path):
    names = ["triangle", "disc", "square"]
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names}}}})}
    for split, folder in (("train", "train"), ("validation", "val"), ("test", "val")):
        rows = [
            {
                "image": {"bytes": row["content"], "path": Path(row["path"]).name},
                "label": -1 if split == "test" else names.index(row["label"]),
            }
            for row in rows_of(folders / folder)
        ]
        write(tmp_path / "set" / "data" / f"{split}-00000-of-00001.parquet", rows, metadata)

    ours = load(tmp_path / "set")

    assert seen(ours) == seen(load(folders))
    assert ours.classes == ((1, "disc"), (2, "square"), (0, "triangle"))


def test_a_split_column_and_columns_by_name(folders, tmp_path):
    rows = [
        {"File": r["path"], "a": b"x", "b": r["content"], "c": r["label"], "d": 1, "Split": split}
        for folder, split in (("train", "TRAIN"), ("val", "dev"))
        for r in rows_of(folders / folder)
    ]
    table = write(tmp_path / "t.parquet", rows)

    with pytest.raises(UserError, match=r"Set data\.image_column to one of: a, b"):
        load(table)
    with pytest.raises(UserError, match=r"Set data\.label_column to one of: .*c, d"):
        load(table, image_column="b")
    assert seen(load(table, image_column="B", label_column="c")) == seen(load(folders))


def test_numbers_are_classes_in_their_own_order(folders, tmp_path):
    rows = [{"img": r["content"], "y": (2.0, 10.0)[n % 2]} for n, r in enumerate(rows_of(folders))]

    assert load(write(tmp_path / "t.parquet", rows)).classes == ((2, "2"), (10, "10"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"label": None}, "row 3 has no label"),
        ({"content": None}, "row 3 has no image bytes"),
        ({"content": b"text"}, "row 3: /.*/train_.*no known format"),
    ],
)
def test_a_bad_row_is_named(change, message, folders, tmp_path):
    rows = [row | {"split": "train"} for row in rows_of(folders)]
    rows[3] |= change
    with pytest.raises(UserError, match=f"t.parquet, {message}"):
        load(write(tmp_path / "t.parquet", rows))


def test_a_damaged_file_is_named(folders, tmp_path):
    table = write(tmp_path / "t.parquet", rows_of(folders))
    table.write_bytes(table.read_bytes()[:-20])
    with pytest.raises(UserError, match=r"Cannot read \S+t\.parquet as Parquet"):
        load(table)


def test_a_table_is_staged_once_and_again_when_it_changes(folders, tmp_path):
    table, rows = tmp_path / "table", rows_of(folders)
    write(table / "0.parquet", rows[:20])
    first = load(table).train.packs[0].path
    stamp = first.stat().st_mtime_ns

    assert load(table).train.packs[0].path.stat().st_mtime_ns == stamp
    write(table / "1.parquet", rows[20:])
    assert count(load(table)) == 30


@pytest.mark.parametrize("partition_by", [None, "label"])
def test_rows_deleted_from_a_delta_table_stay_deleted(partition_by, folders, tmp_path):
    table = tmp_path / "a table"
    rows = [row | {"label": row["label"] + " / 50%"} for row in rows_of(folders)]
    deltalake.write_deltalake(table, pa.Table.from_pylist(rows), partition_by=partition_by)
    assert count(load(table)) == 30

    deltalake.DeltaTable(table).delete("label = 'disc / 50%' or path like '%val_%'")

    assert count(load(table)) == 16
    assert [category.name for category in load(table).classes] == ["square / 50%", "triangle / 50%"]
    with pytest.raises(UserError, match="Give the Delta table"):
        load(next(table.rglob("part*.parquet")))


def test_a_delta_table_with_a_deletion_vector_and_mapped_columns(folders, tmp_path):
    """As Databricks writes by default. deltalake writes neither, so the log is by the protocol."""
    table, rows, deleted = tmp_path / "delta", rows_of(folders), [1, 2, 17]
    file = write(table / "xy" / "0.parquet", [{f"c-{k}": v for k, v in r.items()} for r in rows])
    # A portable 64-bit roaring bitmap with one array container.
    bitmap = struct.pack("<IQIIIHHI3H", 1681511377, 1, 0, 12346, 1, 0, 2, 16, *deleted)
    inline = z85.encode(bitmap + bytes(-len(bitmap) % 4)).decode()
    fields = [
        {
            "name": name,
            "type": kind,
            "nullable": True,
            "metadata": {
                "delta.columnMapping.id": number,
                "delta.columnMapping.physicalName": f"c-{name}",
            },
        }
        for number, (name, kind) in enumerate(
            [("path", "string"), ("content", "binary"), ("label", "string")], 1
        )
    ]
    features = dict.fromkeys(
        ["readerFeatures", "writerFeatures"], ("deletionVectors", "columnMapping")
    )
    actions = {
        "protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features},
        "metaData": {
            "id": "1",
            "format": {"provider": "parquet", "options": {}},
            "schemaString": json.dumps({"type": "struct", "fields": fields}),
            "partitionColumns": [],
            "configuration": {"delta.columnMapping.mode": "name"},
        },
        "add": {
            "path": "xy/0.parquet",
            "partitionValues": {},
            "size": file.stat().st_size,
            "modificationTime": 0,
            "dataChange": True,
            "stats": json.dumps({"numRecords": 30}),
            "deletionVector": {
                "storageType": "i",
                "pathOrInlineDv": inline,
                "sizeInBytes": len(bitmap),
                "cardinality": 3,
            },
        },
    }
    (table / "_delta_log").mkdir()
    log = "\n".join(json.dumps({name: action}) for name, action in actions.items())
    (table / "_delta_log" / f"{0:020}.json").write_text(log)

    kept = [row for number, row in enumerate(rows) if number not in deleted]
    assert seen(load(table)) == seen(load(write(tmp_path / "kept.parquet", kept)))


def test_class_folders_as_people_keep_them(folders, tmp_path):
    source = tmp_path / "download" / "wrapped"
    shutil.copytree(folders / "train", source / "Training")
    shutil.copytree(folders / "val", source / "VALID")
    for stray in (
        "LICENSE.txt",
        "Training/disc/._a.jpg",
        "Training/__MACOSX/a.jpg",
        "VALID/.DS_Store",
    ):
        (source / stray).parent.mkdir(exist_ok=True)
        (source / stray).touch()

    assert seen(load(tmp_path / "download")) == seen(load(folders))
    (source / "VALID" / "disc").rename(source / "VALID" / "Disc")
    assert seen(load(source)) == seen(load(folders))
    (source / "VALID" / "Disc").rename(source / "VALID" / "disk")
    with pytest.raises(UserError, match="classes that training lacks: disk"):
        load(source)


def test_a_class_may_be_called_train(folders, tmp_path):
    source = shutil.copytree(folders / "train", tmp_path / "vehicles")
    (source / "disc").rename(source / "train")

    assert [category.name for category in load(source).classes] == ["square", "train", "triangle"]


def test_the_real_flowers_as_folders_and_as_spark_wrote_them(shared):
    photos, table = (load(shared / "data" / n) for n in ("flower_photos", "flowers_spark_parquet"))

    assert (count(photos), count(table)) == (500, 95)
    assert table.classes == photos.classes
    assert [len(set(source.validation.labels)) for source in (photos, table)] == [5, 5]
