"""A TensorBoard's container after its pip line: prints the size of a picture that it serves.

It runs with loopback alone, as TensorBoard listens on every interface. Arguments: the image's
folder of programs, and the checkpoint storage.
"""

import io
import json
import os
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from contextlib import suppress
from pathlib import Path

from PIL import Image

_URL = "http://127.0.0.1:2600/proxy/board/data/plugin/images"


def get(route, **query):
    with urllib.request.urlopen(f"{_URL}/{route}?{urllib.parse.urlencode(query)}") as reply:
        return reply.read()


def picture():
    for run, tags in json.loads(get("tags")).items():
        for tag in tags:
            first, *_ = json.loads(get("images", run=run, tag=tag))
            query = dict(urllib.parse.parse_qsl(first["query"]))
            return Image.open(io.BytesIO(get("individualImage", **query)))
    return None


def serve(programs, storage):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    python, settings = programs / "python3", storage.parent / "storage.json"
    settings.write_text(json.dumps({"type": "directory", "container_path": str(storage)}))
    ask = "import tensorboard; print(tensorboard.__version__)"
    version = subprocess.check_output([python, "-c", ask], text=True).strip()
    (events,) = storage.glob("*/tensorboard/experiment/*")
    own = {"DET_TASK_ID": "board", "TENSORBOARD_PORT": "2600"}
    board = subprocess.Popen(
        [python, "-m", "determined.exec.tensorboard", version, settings, events],
        env=os.environ | own,
        stdout=sys.stderr,
    )
    while board.poll() is None:
        with suppress(OSError):
            if found := picture():
                return found.size
        time.sleep(0.5)
    sys.exit("TensorBoard died.")


if __name__ == "__main__":
    print(*serve(*map(Path, sys.argv[1:])))
