"""What a real master was recorded to say, and its validator. Both are read from ../shared."""

import json
import runpy
from functools import cache
from pathlib import Path

SHARED = Path(__file__).parents[3] / "shared"


def reply(path):
    return json.loads(_text("replies.json"))[f"GET /api/v1/{path}"]


def container_environment():
    return json.loads(_text("container-environment.json"))


@cache
def schemas():
    return runpy.run_path(SHARED / "tools" / "validate_expconf.py")["Schemas"]()


@cache
def _text(name):
    return (SHARED / "master" / name).read_text()
