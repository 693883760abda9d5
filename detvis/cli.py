"""The `detvis` command: it parses and prints."""

import atexit
import gc
import json
import signal
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from detvis.commands import reports
from detvis.commands.check import check
from detvis.commands.evaluate import evaluate
from detvis.commands.export import FORMATS, export
from detvis.commands.in_project import hand_over_command_line
from detvis.commands.init import init
from detvis.commands.predict import predict
from detvis.commands.profile import profile
from detvis.commands.search import search
from detvis.commands.train import train
from detvis.config.files import parse_overrides
from detvis.errors import UserError, reject_urls
from detvis.runtime.failures import explaining_memory
from detvis.runtime.processes import stop_status
from detvis.system.project_files import project_of_config, project_of_model
from detvis.urls import without_password


class _Path(click.Path):
    """Rejects a URL before click converts it to a path, or quotes it in a message."""

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        reject_urls(value)
        return super().convert(value, param, ctx)


class _Command(click.Command):
    def invoke(self, ctx: click.Context) -> Any:
        if config := ctx.params.get("config"):
            hand_over_command_line(project_of_config(config))
        elif model := ctx.params.get("model"):
            hand_over_command_line(project_of_model(model))
        return super().invoke(ctx)


class _Commands(click.Group):
    command_class = _Command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with explaining_memory("The command"):
                return super().invoke(ctx)
        except KeyboardInterrupt:
            click.echo("Stopped.", err=True)
            sys.exit(stop_status(signal.SIGINT))
        except click.UsageError as error:  # It quotes the arguments.
            if (message := without_password(error.format_message())) == error.format_message():
                raise
            raise click.UsageError(message, error.ctx) from None
        except UserError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands)
def main() -> None:
    """Train Determined's vision trials on this machine, from the configs that a cluster takes."""
    atexit.register(gc.freeze)  # The interpreter's final collections would take a second.


_config = click.argument("config", type=_Path(exists=True, dir_okay=False, path_type=Path))
_set = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    callback=lambda _context, _option, assignments: parse_overrides(assignments),
    help="Change a key of the config, such as data.skip_bad_files=true.",
)
_slots = click.option(
    "--slots",
    type=click.IntRange(min=0),
    help="Processes, one a GPU.  [default: resources.slots_per_trial]",
)
_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
_model = click.argument("model", type=_Path(path_type=Path))
_master = click.option(
    "--master", metavar="URL", help="For a MODEL that is a UUID or a name.  [default: DET_MASTER]"
)
_direction = click.option("--direction", metavar="AB|BA", help="A CycleGAN's.  [default: AB]")
_device = click.option("--device", help="cpu or cuda.  [default: a GPU if there is one]")
_run_folder = click.option(
    "--out",
    type=_Path(path_type=Path),
    metavar="DIR",
    help="The folder for the results.  [default: runs/NAME]",
)


def _detector_options(command: Any) -> Any:
    def option(flag: str, text: str, **more: Any) -> Any:
        return click.option(flag, default=None, help=text, **more)

    options = [
        option("--threshold", "Drop the boxes that score less.", metavar="SCORE|best"),
        option(
            "--nms-iou", "The overlap at which a box removes another.  [default: 0.5]", type=float
        ),
        option("--agnostic-nms", "Let a box remove those of other classes too.", is_flag=True),
        option("--max-detections", "The most boxes of an image.", type=int),
        option("--input-size", "The short side that images are resized to.", type=int),
        option("--tiles/--no-tiles", "[default: for images far larger than those of training]"),
        option("--tile-size", "Use tiles with this side, in the image's own pixels.", type=int),
    ]
    for add in reversed(options):
        command = add(command)
    return command


@main.command("train")
@_config
@_set
@_slots
@_run_folder
def train_command(**arguments: Any) -> None:
    """Train the experiment in CONFIG. The same command again resumes it."""
    click.echo(reports.train_report(result := train(**arguments)))
    sys.exit(0 if result.finished else stop_status())


@main.command("search")
@_config
@_set
@_slots
@_run_folder
def search_command(**arguments: Any) -> None:
    """Search the hyperparameters of CONFIG. The same command again resumes the search."""
    click.echo(reports.search_report(result := search(**arguments, say=click.echo)))
    sys.exit(0 if result.best_config else stop_status())


@main.command("check")
@_config
@_set
@_slots
@_json
@click.option(
    "--sheet",
    type=_Path(dir_okay=False, path_type=Path),
    help="Where the contact sheet goes.  [default: runs/NAME-check.jpg]",
)
@click.option("--augmented", is_flag=True, help="Put training's first samples on the sheet.")
@click.option(
    "--dump",
    type=_Path(dir_okay=False, path_type=Path),
    help="Write the labels as they were read, as COCO JSON with each image's split.",
)
def check_command(as_json: bool, **arguments: Any) -> None:
    """Check CONFIG and every image of its data. The exit status says whether training can start."""
    with redirect_stdout(sys.stderr):
        result = check(**arguments)
    click.echo(json.dumps(asdict(result)) if as_json else reports.check_report(result))
    sys.exit(0 if result.ok else 1)


@main.command("profile")
@_config
@_set
@click.option("--steps", default=20, type=click.IntRange(min=1), show_default=True)
def profile_command(**arguments: Any) -> None:
    """Time the parts of a training step of CONFIG, and say which setting to change."""
    click.echo(reports.profile_report(profile(**arguments)))


@main.command("evaluate")
@_model
@click.option("--source", metavar="DATA", help="[default: the run's validation data]")
@click.option("--split", help="Another split of the data, such as test.")
@click.option("--extractor", help="For a CycleGAN's kid and fid.  [default: the run's]")
@click.option(
    "--report",
    type=_Path(readable=False),
    metavar="DIR",
    help="Write a page there that shows why the model errs.",
)
@_set
@_detector_options
@_master
@_device
@_json
def evaluate_command(as_json: bool, **arguments: Any) -> None:
    """Score MODEL: a run folder, a model folder or a checkpoint."""
    with redirect_stdout(sys.stderr):
        result = evaluate(**arguments)
    rest = {"images": result.images, "classes": result.classes, "notes": result.notes}
    rest |= {"report": str(result.report)} if result.report else {}
    click.echo(json.dumps(result.metrics | rest) if as_json else reports.evaluation_report(result))


@main.command("predict")
@_model
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option("--out", required=True, metavar="DIR", help="The folder for the results.")
@_direction
@click.option(
    "--annotations", metavar="FILE", help="A COCO file: predict its images, under its ids."
)
@click.option("--pictures/--no-pictures", default=True, help="Whether a detector draws its boxes.")
@_detector_options
@click.option(
    "--intensity-window",
    type=(int, int),
    metavar="LOW HIGH",
    help="The 16-bit values for black and white.  [default: the run's]",
)
@_master
@_device
@click.option("--slots", type=click.IntRange(min=0), help="Processes, one a GPU.  [default: 1]")
def predict_command(**arguments: Any) -> None:
    """Run MODEL on image files and folders. The exit status is 1 if an image could not be read."""
    result = predict(**arguments)
    click.echo(result.summary())
    sys.exit(1 if result.failed else 0)


@main.command("export")
@_model
@click.option("--format", required=True, type=click.Choice(FORMATS, case_sensitive=False))
@click.option("--out", required=True, metavar="FILE")
@_direction
@_master
def export_command(**arguments: Any) -> None:
    """Write MODEL for use without detvis."""
    click.echo(reports.export_report(export(**arguments)))


@main.command("init")
@click.argument("folder", type=_Path(readable=False), metavar="DIR")
def init_command(folder: str) -> None:
    """Write the trials, the configs and all that a cluster needs into DIR."""
    click.echo(reports.init_report(init(folder)))
