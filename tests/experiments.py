"""Reads a config as a trial does, with a seeded sample of each search range."""

from detvis.config.files import parse_overrides, read_config
from detvis.config.search_space import filled, ranges
from detvis.runtime.project import load_trial_class, trial_spec
from tests.support import ROOT, optional

optuna = optional("optuna")


def experiment_of(path, *assignments):
    config = read_config(path, parse_overrides(assignments))
    if path.stem == "finetune":
        config["data"].setdefault("source", "shapes")
    trial = optuna.create_study(sampler=optuna.samplers.RandomSampler(0)).ask()
    chosen = {key: values.suggest(trial, key) for key, values in ranges(config["hyperparameters"])}
    hparams = filled(config["hyperparameters"], chosen)
    schema = load_trial_class(trial_spec(config), ROOT).task.schema
    return schema.read(config, hparams, config["resources"]["slots_per_trial"])
