"""The built-in data sets that are downloaded, verified and unpacked."""

from dataclasses import dataclass
from pathlib import Path

from detvis.errors import UserError
from detvis.sources.archives import unpack
from detvis.system.cache import private_cache
from detvis.system.files import checksum

_BY_HAND = "You can also unpack the set yourself and give its folder as data.source."


@dataclass(frozen=True)
class Archive:
    url: str
    size: int
    sha256: str


@dataclass(frozen=True)
class Download:
    task: str
    archives: tuple[Archive, ...]
    # The folder that the archive wraps everything in.
    top_folder: str | None = None
    checksum_note: str = ""


def _cyclegan_set(name: str, size: int, sha256: str) -> Download:
    url = f"https://efrosgans.eecs.berkeley.edu/cyclegan/datasets/{name}.zip"
    note = "The sum was recorded at the authors' earlier address; they may have repacked the file. "
    return Download("translation", (Archive(url, size, sha256),), name, note)


DOWNLOADS = {
    "coco2017": Download(
        "detection",
        (
            Archive(
                "http://images.cocodataset.org/annotations/annotations_trainval2017.zip",
                252_907_541,
                "113a836d90195ee1f884e704da6304dfaaecff1f023f49b6ca93c4aaae470268",
            ),
            Archive(
                "http://images.cocodataset.org/zips/val2017.zip",
                815_585_330,
                "4f7e2ccb2866ec5041993c9cf2a952bbed69647b115d0f74da7ce8f4bef82f05",
            ),
            Archive(
                "http://images.cocodataset.org/zips/train2017.zip",
                19_336_861_798,
                "69a8bb58ea5f8f99d24875f21416de2e9ded3178e903f1f7603e283b9e06d929",
            ),
        ),
    ),
    "monet2photo": _cyclegan_set(
        "monet2photo",
        305_231_073,
        "88f91b00fc228f97c9411fbf1880ec1d119c98f1722e4cfcfaa2fb35fac05b04",
    ),
    "horse2zebra": _cyclegan_set(
        "horse2zebra",
        116_867_962,
        "a74d9d392eecca9966b51287a76ca126af473d9de4f3e8fc0e9cda08fa1730a1",
    ),
    "flowers": Download(
        "classification",
        (
            Archive(
                "http://download.tensorflow.org/example_images/flower_photos.tgz",
                228_813_984,
                "4c54ace7911aaffe13a365c34f650e71dd5bf1be0a58b464e5a7183e3e595d9c",
            ),
        ),
        "flower_photos",
    ),
}


def download_set(download: Download, downloaded_path: str | None, folder: Path) -> None:
    """Unpack the archives into `folder`. After a failed transfer they stay for the next call."""
    from detvis.sources.remote import fetch_file  # fsspec is slow to import.

    (cache := private_cache(downloaded_path, "archives")).mkdir(exist_ok=True)
    paths = {archive: cache / archive.sha256 for archive in download.archives}
    for archive, path in paths.items():
        fetch_file(archive.url, path, archive.size, f"Try again. {_BY_HAND}")
        if checksum(path) != archive.sha256:
            path.unlink()
            raise UserError(
                f"{archive.url} does not have the expected SHA-256, so it was discarded. "
                f"{download.checksum_note}{_BY_HAND}"
            )
    try:
        for archive, path in paths.items():
            unpack(path, folder, archive.url)
    finally:
        for path in paths.values():
            path.unlink()
    if download.top_folder:
        for child in list((folder / download.top_folder).iterdir()):
            child.rename(folder / child.name)
        (folder / download.top_folder).rmdir()
