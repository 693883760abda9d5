"""A `data` key that the source's reader would ignore is an error."""

import pytest

from detvis import UserError
from detvis.settings import ClassifierData
from detvis.sources.classification import load_classification
from tests import exports
from tests.scenes import write_class_directories


def test_class_directories_reject_a_column_key(tmp_path):
    write_class_directories(tmp_path, range(20))

    with pytest.raises(UserError, match=r"data\.split_column does not apply.* class directories"):
        load_classification(ClassifierData(source=str(tmp_path), split_column="fold"))


def test_coco_rejects_a_column_key_unless_another_source_may_use_it(tmp_path):
    exports.write_coco(tmp_path / "coco", exports.photos())
    exports.write_csv(tmp_path / "csv", exports.photos(1))

    with pytest.raises(UserError, match=r"data\.label_column does not apply.* coco labels"):
        exports.load(tmp_path / "coco", label_column="class")
    assert exports.load(
        tmp_path / "coco", label_column="class", validation_source=str(tmp_path / "csv")
    )
