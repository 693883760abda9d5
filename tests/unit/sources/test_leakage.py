"""Validation contains no copy, near duplicate or video frame of a training image."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageDraw, ImageEnhance, ImageOps

from detvis import UserError
from detvis.images import examine
from detvis.images.perceptual_hash import compute_distances, count_bits, unpack_hashes
from detvis.settings import ClassifierData, DetectionData
from detvis.sources import hold_out, leakage
from detvis.sources.classification import load_classification
from detvis.sources.detection import load_detection
from detvis.sources.neighbors import find_neighbors, label_components
from tests.scenes import generate_scene, generate_video, save_image, write_class_directories


def load_splits(source, **keys):
    sources = list(map(str, source)) if isinstance(source, list) else str(source)
    return load_classification(ClassifierData(source=sources, **keys))


def list_paths(split):
    return [Path(split.path(index)) for index in range(len(split))]


def list_stems(split):
    return {path.stem for path in list_paths(split)}


@given(st.lists(st.integers(0, 2**64 - 1), min_size=1))
def test_count_bits_equals_python(words):
    assert count_bits(np.array(words, np.uint64)).tolist() == [word.bit_count() for word in words]


@given(st.lists(st.tuples(st.integers(0, 29), st.integers(0, 29)), max_size=40))
def test_label_components_equals_naive_merging(edges):
    expected = list(range(30))
    for edge in edges:
        low, high = sorted(expected[node] for node in edge)
        expected = [low if label == high else label for label in expected]

    actual = label_components(30, *np.array(edges, np.int64).reshape(-1, 2).T)

    assert actual.tolist() == expected


def test_find_neighbors_finds_copies_among_many_references():
    rng = np.random.default_rng(0)
    bits = rng.random((50_000, 256)) < 0.5
    noisy = bits[:1000] ^ (rng.random((1000, 256)) < 10 / 256)
    references, queries = (unpack_hashes(np.packbits(rows).tobytes()) for rows in (bits, noisy))

    indices, distances = find_neighbors(queries, references)

    assert (indices[:, 0] == np.arange(1000)).mean() > 0.98
    assert (distances[:, 1] > 64).all()


def test_hash_ignores_exif_rotation_and_bit_depth(tmp_path):
    scene, exif = generate_scene(0).convert("L"), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    files = [
        save_image(scene, tmp_path / "plain.png"),
        save_image(scene.rotate(90, expand=True), tmp_path / "rotated.jpg", exif=exif, quality=95),
        save_image(Image.fromarray(np.asarray(scene, np.uint16) * 4 + 900), tmp_path / "deep.png"),
    ]

    hashes = unpack_hashes(b"".join(examine(str(file)).perceptual_hash for file in files))

    assert compute_distances(hashes[:1], hashes).max() <= 12


def test_supplied_split_loses_copies_twins_and_near_duplicates(tmp_path):
    files = write_class_directories(tmp_path / "train", range(30))
    write_class_directories(tmp_path / "val", range(100, 110))
    scene, validation = generate_scene(2), tmp_path / "val/even"
    shutil.copy(files[0], validation / "copy.png")
    save_image(scene.resize((150, 100)), validation / "resized.jpg", quality=60)
    save_image(ImageEnhance.Brightness(scene).enhance(0.8), validation / "darker.png")
    save_image(ImageOps.mirror(scene), validation / "mirrored.png")
    save_image(scene.crop((1, 1, 96, 64)), validation / "cropped.png")
    save_image(generate_scene(50), tmp_path / "train/even/kiwi_png.rf.a1.png")
    save_image(generate_scene(50).rotate(90), validation / "kiwi_png.rf.b2.png")

    splits = load_splits(tmp_path)

    assert list_stems(splits.validation) == set(map(str, range(100, 110)))
    assert len(splits.train) == 31
    assert len(load_splits(tmp_path, near_duplicates="keep").validation) == 15
    assert len(load_splits(tmp_path, reader_version=2).validation) == 16


def test_supplied_split_keeps_images_that_differ_only_in_color(tmp_path):
    for split, colors in {"train": ["red", "blue"], "val": ["lime", "yellow"]}.items():
        for label, color in enumerate(colors):
            image = Image.new("RGB", (64, 64), "black")
            ImageDraw.Draw(image).ellipse((5, 9, 40, 50), fill=color)
            save_image(image, tmp_path / split / f"class{label}" / f"{color}.png")

    assert list_stems(load_splits(tmp_path).validation) == {"lime", "yellow"}


def test_supplied_split_needs_a_key_when_most_of_it_is_frames_of_training_videos(tmp_path):
    for label in "ab":
        for number, frame in enumerate(generate_video(ord(label), 21)):
            split = "val" if number % 4 == 2 else "train"
            save_image(frame, tmp_path / split / label / f"{label}_{number}.png")
        save_image(generate_scene(ord(label)), tmp_path / "val" / label / f"still_{label}.png")

    with pytest.raises(UserError, match=r"10 of 12 images.*data\.near_duplicates"):
        load_splits(tmp_path)
    validation = load_splits(tmp_path, near_duplicates="exclude").validation
    assert list_stems(validation) == {"still_a", "still_b"}


def test_supplied_split_loses_the_groups_of_training(tmp_path):
    for seed in range(12):
        split, patient = ("train", seed // 2) if seed < 8 else ("val", seed // 2 - 1)
        save_image(
            generate_scene(seed), tmp_path / split / "ab"[seed % 2] / f"p{patient}_{seed}.png"
        )

    assert list_stems(load_splits(tmp_path, group_by=r"p\d+").validation) == {"p4_10", "p4_11"}


def test_hold_out_replaces_a_validation_source_that_training_contains(tmp_path):
    write_class_directories(tmp_path, range(20))

    splits = load_splits(tmp_path, validation_source=str(tmp_path))

    assert len(splits.train) + len(splits.validation) == 20
    assert not list_stems(splits.train) & list_stems(splits.validation)


def test_hold_out_leaves_the_test_split_independent(tmp_path):
    write_class_directories(tmp_path / "train", range(20))
    write_class_directories(tmp_path / "test", range(20, 26))

    def list_validation_splits(**keys):
        return {path.parts[-3] for path in list_paths(load_splits(tmp_path, **keys).validation)}

    assert list_validation_splits() == {"train"}
    assert list_validation_splits(validation_split="test") == {"test"}
    assert list_validation_splits(reader_version=2) == {"test"}


@pytest.mark.parametrize("naming", ["by video", "one sequence", "shuffled"])
def test_hold_out_keeps_the_frames_of_a_video_together(naming, tmp_path):
    videos, shuffled = {}, np.random.default_rng(0).permutation(160)
    for video in range(16):
        for number, frame in enumerate(
            generate_video(video, 10, 40 if naming == "by video" else 2)
        ):
            position = 10 * video + number
            name = {
                "by video": f"take{video}_{number}",
                "one sequence": f"{position:04}",
                "shuffled": f"{shuffled[position]}",
            }[naming]
            videos[name] = video
            save_image(frame, tmp_path / "ab"[video % 2] / f"{name}.jpg")

    splits = load_splits(tmp_path)

    train, validation = (
        {videos[n] for n in list_stems(s)} for s in (splits.train, splits.validation)
    )
    assert len(validation) == 2
    assert not train & validation


def test_hold_out_keeps_a_video_together_that_is_most_of_the_data(tmp_path):
    for seed in range(100):
        name = f"take{max(0, seed // 10 - 6)}_{seed}.png"
        save_image(generate_scene(seed), tmp_path / "ab"[seed % 2] / name)

    validation = list_stems(load_splits(tmp_path).validation)

    assert len(validation) == 10 and len({stem.partition("_")[0] for stem in validation}) == 1


def test_hold_out_keeps_near_duplicates_together(tmp_path):
    for file in write_class_directories(tmp_path, range(40)):
        name = f"{int(file.stem) * 7 % 40}-export.jpg"
        save_image(Image.open(file).resize((120, 80)), file.with_name(name), quality=70)

    splits = load_splits(tmp_path)

    exported = {
        f"{int(stem) * 7 % 40}-export" for stem in list_stems(splits.validation) if stem.isdigit()
    }
    assert (
        exported == {stem for stem in list_stems(splits.validation) if not stem.isdigit()} != set()
    )


def test_hold_out_names_the_keys_when_each_class_is_one_video(tmp_path):
    for label in "ab":
        for number, frame in enumerate(generate_video(ord(label), 30)):
            save_image(frame, tmp_path / label / f"{number}.png")

    with pytest.raises(UserError, match=r"frames of a video.*validation_source.*near_duplicates"):
        load_splits(tmp_path)
    assert len(load_splits(tmp_path, near_duplicates="keep").validation) >= 5


def test_hold_out_samples_images_that_all_look_alike(tmp_path):
    part = np.asarray(generate_scene(0), float)
    for seed in range(1, 101):
        image = Image.fromarray((0.7 * part + 0.3 * np.asarray(generate_scene(seed))).astype("u1"))
        save_image(image, tmp_path / ("good", "defective")[seed % 2] / f"{seed}.png")

    assert 8 <= len(load_splits(tmp_path).validation) <= 13


def test_hold_out_keeps_subjects_together_whatever_their_names(tmp_path):
    subjects = ["A", "B", "ann", "val", "images", "eve", "bob", "kim", "joe", "zoe"]
    for seed in range(200):
        directory = tmp_path / ("healthy", "ill")[seed % 2] / subjects[seed // 20]
        save_image(generate_scene(seed), directory / f"{seed}.png")

    splits = load_splits(tmp_path, class_depth=1)

    train, validation = (
        {p.parent.name for p in list_paths(s)} for s in (splits.train, splits.validation)
    )
    assert len(splits.train) + len(splits.validation) == 200
    assert validation and not train & validation


def test_hold_out_separates_the_videos_of_aerial_cars(shared):
    splits = load_detection(DetectionData(source=str(shared / "data/aerial_cars")))

    train, validation = (
        {s.rpartition("-")[0] or s for s in list_stems(p)}
        for p in (splits.train, splits.validation)
    )
    assert validation and not train & validation


@pytest.mark.parametrize("layout", ["train", "."])
def test_second_start_reuses_the_comparison_until_a_file_changes(layout, tmp_path, monkeypatch):
    files = write_class_directories(tmp_path / layout, range(20))
    write_class_directories(tmp_path / layout.replace("train", "val"), range(20, 24))
    expected = list_stems(load_splits(tmp_path).validation)
    for module in (hold_out, leakage):
        monkeypatch.setattr(module, "build_index", None)

    assert list_stems(load_splits(tmp_path).validation) == expected
    save_image(generate_scene(99), files[0])
    with pytest.raises(TypeError, match="not callable"):
        load_splits(tmp_path)


def test_source_list_rejects_a_repeated_source(tmp_path):
    write_class_directories(tmp_path / "a", range(20))
    shutil.copytree(tmp_path / "a", tmp_path / "b")

    for second in "ab":
        with pytest.raises(UserError, match=r"data\.source lists .* the same images and labels"):
            load_splits([tmp_path / "a", tmp_path / second])
