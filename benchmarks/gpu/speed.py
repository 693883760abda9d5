"""Every model against the stock loops, at a recipe's per-slot batch."""

import time
from collections.abc import Sequence

import click

from benchmarks import matches, projection
from benchmarks.gpu.sitting import Sitting
from benchmarks.meters import Reading, convolution_rate
from benchmarks.peers import ON_GPU
from benchmarks.processes import in_new_process
from benchmarks.race import Lane, Race, is_ours, table

# Real JPEG files, by preference. The classifier can do with any photos.
_DATA = {
    "detection": ("coco2017_subset", "construction_safety", "bccd"),
    "translation": ("apple2orange", "monet2photo"),
    "classification": ("flower_photos", "coco2017_subset", "construction_safety", "bccd"),
}
_MOST_ROUNDS = 3
_PROFILED_STEPS = 5 if ON_GPU else 1
# Shares of the time that is left. A lane that is still compiling by then is given up.
_FOR_WARMING_UP = 0.7
_FOR_TIMING = 0.75


def run(sitting: Sitting, recipe: str, compiled: bool) -> None:
    ceiling, races = None, list[Race]()
    with sitting.attempt("the ceiling"):
        ceiling = sitting.results["ceiling_flops"] = in_new_process(convolution_rate)
    sources = sitting.results["data"] = {task: sitting.source(*_DATA[task]) for task in _DATA}
    scale = matches.gpu_scale(recipe) if ON_GPU else matches.REHEARSAL_SCALE
    for model in sitting.models:
        with sitting.attempt(model):
            (folder := sitting.scratch / model).mkdir()
            match = matches.make(model, sources[matches.TASKS[model]], folder, scale)
            races.append(Race(match, folder, compiled))
    # A GPU host compiles all at once on its many cores. On a CPU they would only share two.
    groups = [races] if ON_GPU else [[race] for race in races]
    sitting.results["races"] = []
    sitting.file("-kernels.txt").write_text("")
    for done, group in enumerate(groups):
        with sitting.attempt("the race"):
            try:
                _hold(group, time.monotonic() + sitting.seconds_left / (len(groups) - done))
            finally:
                for race in group:
                    race.stop()
                    _report(sitting, race, ceiling)


def _hold(races: Sequence[Race], deadline: float) -> None:
    def after(share: float) -> float:
        return time.monotonic() + share * (deadline - time.monotonic())

    warm_by = after(_FOR_WARMING_UP)
    lanes = [
        (race.match, label, race.start(label)) for race in races for label in list(race.waiting)
    ]
    compiling = [lane for _, label, lane in lanes if "compiled" in label]
    eager = [(match.has_one_shape, lane) for match, label, lane in lanes if "compiled" not in label]
    _begin(compiling)
    # These let cuDNN time its kernels, so they go while the GPU is still quiet.
    _await(_begin([lane for has_one_shape, lane in eager if has_one_shape]), warm_by)
    for has_one_shape, lane in eager:
        if not has_one_shape:  # One at a time, or they would not fit the GPU's memory.
            _await(_begin([lane]), warm_by)
    _await(compiling, warm_by)

    timed_by = after(_FOR_TIMING)
    for _ in range(_MOST_ROUNDS):
        began = time.monotonic()
        for race in races:
            race.time_a_round(deadline)
        if 2 * time.monotonic() - began > timed_by:
            break
    for race in races:
        race.profile(_PROFILED_STEPS, deadline)
        race.count_arithmetic(deadline)


def _begin(lanes: Sequence[Lane]) -> Sequence[Lane]:
    for lane in lanes:
        lane.contender.begin(lane.warm_up_turn)
    return lanes


def _await(lanes: Sequence[Lane], deadline: float) -> None:
    for lane in lanes:
        lane.warm_up = lane.contender.reading(deadline)


def _report(sitting: Sitting, race: Race, ceiling: float | None) -> None:
    figures, model = race.figures(ceiling), race.match.model
    sitting.results["races"].append(figures)
    click.echo(f"\n{table(figures)}")
    for label, lane in figures["lanes"].items():
        if ON_GPU and is_ours(label) and (rate := lane["images_per_second"]):
            step = race.match.batch / rate
            lane["projection"] = projection.efficiencies(model, step)
        problems = filter(None, [lane["error"], *lane["warnings"]])
        sitting.failures += [f"{model}, {label}: {problem}" for problem in problems]
    with sitting.file("-kernels.txt").open("a") as file:
        for label, entry in race.lanes.items():
            if entry.kernels:
                file.write(f"{race.match.name}: {label}\n{_listing(entry.kernels)}\n\n")


def _listing(kernels: Reading) -> str:
    steps, busy = kernels["steps"], kernels["busy_seconds"]
    lines = [f"A step: {1000 * busy / steps:.1f} ms in {kernels['calls'] // steps} calls"]
    lines += [
        f"{spent / busy:6.1%}{1000 * spent / steps:10.2f} ms{calls // steps:6} x  {name[:140]}"
        for spent, calls, name in kernels["top"]
    ]
    return "\n".join(lines)
