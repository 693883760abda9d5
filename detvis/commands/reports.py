"""What the commands print."""

import shlex
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from detvis.commands.check import REFUSED_BY_A_MASTER, CheckResult
from detvis.commands.export import ExportResult
from detvis.commands.profile import ProfileResult
from detvis.commands.search import SearchResult
from detvis.commands.train import TrainResult
from detvis.config.files import PREDICT
from detvis.runtime.local.run_folder import headline
from detvis.system.text import brief, call_text, table
from detvis.tasks.predict_result import ModelIdentity

if TYPE_CHECKING:
    from detvis.tasks.predictor import Evaluation

_SHOWN_CLASSES = 100
_SHOWN_EXAMPLES = 5


def train_report(result: TrainResult) -> str:
    steps, folder = result.steps, result.folder
    if not result.finished:
        stopped = f"Stopped and saved at step {steps.after} of {steps.planned}."
        return f"{stopped}\nThe same command resumes the run."
    done = "This run had already finished" if steps.before == steps.after else "Finished"
    lines = [f"{done} at step {steps.after}. The results are in {folder.path}"]
    if result.best:
        scores = headline(result.best, folder.metric)
        lines.append(f"  best model   {folder.model} (step {result.best['batches']}: {scores})")
    lines.append(f"  metrics      {folder.metrics}")
    lines.append(f"  pictures     tensorboard --logdir {shlex.quote(str(folder.tensorboard))}")
    return "\n".join(lines)


def search_report(result: SearchResult) -> str:
    rows: list[list[object]] = [
        ["trial", result.metric, "epochs", "state", *result.trials[0].chosen]
    ]
    for trial in result.trials:
        best = "-" if trial.best is None else f"{trial.best:.4f}"
        rows.append([trial.number, best, f"{trial.epochs:g}", trial.state, *trial.chosen.values()])
    ending = "Stopped. The same command resumes the search."
    if result.best_config:
        ending = f"To train the best again: detvis train {shlex.quote(str(result.best_config))}"
    return f"\n{table(rows)}\n\n{ending}"


def check_report(result: CheckResult) -> str:
    parts = []
    if result.plan:
        parts.append(
            f"Plan for {result.plan['trial']}\n"
            + table(
                [*result.plan["text"].items(), *(("note", note) for note in result.notes)], "  "
            )
        )
    if result.splits:
        columns = list(next(iter(result.splits.values())))
        parts.append(
            table(
                [
                    ["split", *columns],
                    *([name, *counts.values()] for name, counts in result.splits.items()),
                ]
            )
        )
        rows = [
            [row["name"], row["id"], *(row["counts"].get(name, 0) for name in result.splits)]
            for row in result.classes
        ]
        more = len(rows) - _SHOWN_CLASSES
        parts.append(
            table([["class", "id", *result.splits], *rows[:_SHOWN_CLASSES]])
            + (f"\nand {more} more: see --json" if more > 0 else "")
        )
    if fit := result.anchors:
        parts.append(
            "Box sides in input pixels: 5% below {:g}, median {:g}, 5% above {:g}. ".format(
                *fit["box_sides"].values()
            )
            + "Anchors run from {} to {}, ".format(*fit["anchor_sides"])
            + f"and {1 - fit['share_unmatched']:.0%} of the boxes overlap one by half."
        )
    for group in result.problems:
        lines = [
            f"  {brief(example['message'])}" for example in group["examples"][:_SHOWN_EXAMPLES]
        ]
        if group["count"] > len(lines):
            lines.append(f"  and {group['count'] - len(lines)} more")
        parts.append(
            "\n".join(
                [f"{group['severity'].capitalize()}: {group['kind']} ({group['count']})", *lines]
            )
        )
    if result.contact_sheet:
        parts.append(f"Contact sheet: {result.contact_sheet}")
    if result.dump:
        parts.append(f"Labels as they were read: {result.dump}")
    job = "Prediction" if result.plan.get("trial") == PREDICT else "Training"
    summary = f"{job} can start." if result.ok else f"{job} cannot start."
    if result.ok and any(group["kind"] == REFUSED_BY_A_MASTER for group in result.problems):
        summary = "Training can start on one machine, but not on a cluster."
    return "\n\n".join([*parts, summary])


def evaluation_report(result: "Evaluation") -> str:
    rows = [*map(list, result.classes[:1]), *(list(row.values()) for row in result.classes)]
    totals = [("images", result.images), *((k, f"{v:.4f}") for k, v in result.metrics.items())]
    notes = [("note", note) for note in result.notes]
    notes += [("report", str(result.report))] if result.report else []
    return f"{table(rows)}\n\n{table([*totals, *notes])}".lstrip("\n")


def export_report(result: ExportResult) -> str:
    facts, (model, *_, description) = result.description, result.files
    lines = [f"Wrote {', '.join(map(str, result.files))}"]
    lines.append(f"Model: {ModelIdentity(**facts['model'])}")
    if "builder" in facts:
        build = call_text(facts["builder"].removesuffix(".py") + ".build", facts["arguments"])
        lines.append(f"It loads strictly into {facts['same_as'] or build}")
    elif facts["format"] == "onnx":
        lines.append(f"{model} gives PyTorch's results in onnxruntime.")
    lines.append(f"Left to you: {facts['left_to_you']} {description.name} has the classes.")
    return "\n".join(map(brief, lines))


def profile_report(result: ProfileResult) -> str:
    timings, tuning, step = result.timings, result.timings.tuning, result.timings.step_seconds
    batch, compiled = tuning.per_slot_batch_size, "compiled" if tuning.compile else "not compiled"
    heading = (
        f"The mean of {timings.steps} steps of {batch} images, {tuning.micro_batch_size} at a time,"
        f" on one {tuning.device_type} slot: {tuning.precision}, {compiled}"
    )
    epoch, run = (timedelta(seconds=round(n * result.epoch_seconds)) for n in (1, result.epochs))
    on_slots = f" on {result.slots} slots, if exchanges cost nothing" if result.slots > 1 else ""
    rows = [
        *(
            (part, f"{1000 * spent:8.1f} ms {spent / step:4.0%}")
            for part, spent in timings.seconds.items()
        ),
        ("step", f"{1000 * step:8.1f} ms, {batch / step:.1f} images/s"),
        ("padding", f"{timings.padding:.0%} of the pixels"),
        ("memory", f"{timings.peak_bytes / 1e9:.1f} GB at most"),
        ("epoch", f"{epoch}{on_slots}; {run} for the run, with no validation"),
        *(("advice", text) for text in result.advice),
    ]
    return f"{heading}\n{table(rows, '  ')}"


def init_report(folder: Path) -> str:
    return (
        f"Wrote a project in {folder}. Try:\n  cd {shlex.quote(str(folder))}\n"
        "  detvis train configs/retinanet/demo.yaml\n  det experiment create distributed.yaml ."
    )
