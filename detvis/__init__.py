"""Determined trials for vision, which also run on one machine with no cluster."""

from detvis.commands.check import check
from detvis.commands.evaluate import evaluate
from detvis.commands.export import export
from detvis.commands.init import init
from detvis.commands.load import load
from detvis.commands.predict import predict
from detvis.commands.profile import profile
from detvis.commands.search import search
from detvis.commands.spark import from_spark
from detvis.commands.train import train
from detvis.errors import UserError

__all__ = [
    "UserError",
    "check",
    "evaluate",
    "export",
    "from_spark",
    "init",
    "load",
    "predict",
    "profile",
    "search",
    "train",
]
