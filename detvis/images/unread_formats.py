"""Formats that detvis does not read, by name, with the export that it does read."""

import os
import re
from contextlib import suppress

_TO_PNG = "Convert such files to PNG, with 8 or 16 bits."
_IMAGES = {
    suffix: f"{name}, which detvis does not read. {advice}"
    for name, suffixes, advice in (
        ("DICOM", ".dcm .dicom .ima", _TO_PNG),
        ("a volume", ".nii .nii.gz .mha .mhd .nrrd", "Save each slice as a 16-bit PNG."),
        ("HEIC", ".heic .heif", "Convert such files to JPEG."),
        ("a raw photo", ".arw .cr2 .cr3 .dng .nef .orf .raf .rw2", "Convert such files to JPEG."),
        ("a slide or a stack", ".czi .lif .mrxs .nd2 .ndpi .svs", "Save its tiles as PNG."),
        ("an image format", ".exr .fits .hdr .jxl .psd .svg .tga", _TO_PNG),
    )
    for suffix in suffixes.split()
}
UNREAD_IMAGE_SUFFIXES = tuple(_IMAGES)
_VIDEOS = (
    ".3gp .asf .avi .flv .h264 .m2ts .m4v .mjpeg .mkv .mov .mp4 .mpeg .mpg .mts .ogv .webm .wmv"
)
VIDEO_SUFFIXES = tuple(_VIDEOS.split())
# These are often beside the images that were made from them.
_CONTAINERS = {
    suffix: f"{name}, which detvis does not read. {advice}"
    for name, suffixes, advice in (
        ("a video", _VIDEOS, "Save its frames as JPEG."),
        ("an array file", ".h5 .hdf5 .mat .npy .npz", "Save each image as PNG."),
        ("TFRecord", ".tfrec .tfrecord", "Export the images as files, with COCO JSON for boxes."),
        ("an archive inside the source", ".7z .rar .tar .tgz .zip", "Unpack it first."),
    )
    for suffix in suffixes.split()
}
# By what the start of a file holds.
_LABELS = (
    (rb'"shapes"\s*:', "LabelMe JSON", "Convert it to COCO JSON, with labelme2coco."),
    (rb"<annotations[\s>]", "CVAT XML", "Export the task as COCO 1.0."),
    (rb'"(rectanglelabels|from_name)"', "Label Studio JSON", "Export the project as COCO."),
    (rb'"(shape_attributes|_via_settings)"', "VIA JSON", "Export the annotations as COCO."),
    (rb'"classTitle"', "Supervisely JSON", "Export the project as COCO."),
    (rb'"label"\s*:[^{}]*"coordinates"', "Create ML JSON", "Export the project as COCO JSON."),
    (rb"\A\s*[A-Za-z_]+( -?[\d.]+){14}", "KITTI text", "Export the set as COCO JSON or YOLO."),
    (rb"(?m)^(-?[\d.]+ ){8}[A-Za-z]", "DOTA text", "Export the set as COCO JSON or YOLO."),
)
_START_BYTES = 1 << 16


def start_of(path: str) -> bytes:
    if os.path.isfile(path):  # Opening a pipe would wait for ever.
        with suppress(OSError), open(path, "rb") as file:
            return file.read(_START_BYTES)
    return b""


def unread_image(name: str, start: bytes = b"") -> str | None:
    """What follows "FILE is". Scanners write DICOM with no suffix."""
    if start[128:132] == b"DICM":
        return _IMAGES[".dcm"]
    if start[4:12] in (b"ftypheic", b"ftypheix", b"ftypmif1"):
        return _IMAGES[".heic"]
    return next((text for suffix, text in _IMAGES.items() if name.lower().endswith(suffix)), None)


def unread_container(name: str) -> str | None:
    return _CONTAINERS.get("." + name.lower().rpartition(".")[2])


def unread_labels(start: bytes) -> str | None:
    for pattern, name, advice in _LABELS:
        if re.search(pattern, start):
            return f"{name}, which detvis does not read. {advice}"
    return None
