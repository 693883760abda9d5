"""Generated images with the low-frequency structure of photos, and videos that pan across them."""

import numpy as np
from PIL import Image


def generate_scene(seed, size=(96, 64)):
    pixels = np.random.default_rng(seed).integers(0, 256, (12, 12, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


def generate_video(seed, frame_count, step=3):
    """The camera pans by `step` pixels a frame, so that distant frames share nothing."""
    width = 192 + step * frame_count
    pixels = np.random.default_rng(seed).integers(0, 256, (10, width // 20, 3), dtype=np.uint8)
    panorama = Image.fromarray(pixels).resize((width, 128), Image.Resampling.BICUBIC)
    return [panorama.crop((step * n, 0, step * n + 192, 128)) for n in range(frame_count)]


def save_image(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def write_class_directories(directory, seeds):
    """Return the files. The class of a scene is the parity of its seed."""
    return [
        save_image(generate_scene(seed), directory / ("even", "odd")[seed % 2] / f"{seed}.png")
        for seed in seeds
    ]
