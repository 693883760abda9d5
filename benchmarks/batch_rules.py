"""A CycleGAN config at its own batch, and at a larger one under each `lr_scaling`, by KID."""

import tempfile
from pathlib import Path

import click

import detvis
from benchmarks.matches import as_keys
from detvis.config.files import parse_overrides, read_config


def report(config: Path, keys: dict[str, object], **hparams: object) -> None:
    by_kid = {"searcher.metric": "kid", "searcher.smaller_is_better": True}
    keys = keys | by_kid | as_keys(validate_every=1e6, **hparams)
    with tempfile.TemporaryDirectory() as out:
        result = detvis.train(config, keys, out=out)
    assert result.best
    share, content = result.best["kid"] / result.best["kid_untranslated"], result.best["content"]
    click.echo(
        f"RESULT {hparams}: kid is {share:.0%} of the untranslated one, with content "
        f"{content:.2f}, after {result.steps.after} updates"
    )


@click.command(help=__doc__)
@click.argument("config", type=Path)
@click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE")
@click.option("--factor", default=8, show_default=True, help="Of the batch.")
def main(config: Path, assignments: tuple[str, ...], factor: int) -> None:
    keys = parse_overrides(assignments)
    batch = read_config(config, keys)["hyperparameters"]["global_batch_size"]
    report(config, keys, global_batch_size=batch)
    for rule in ("none", "sqrt"):
        report(config, keys, global_batch_size=factor * batch, lr_scaling=rule)


if __name__ == "__main__":
    main()
