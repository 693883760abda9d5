"""What `check` says of a master, held to Determined's schemas, and words that a master changes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import detvis
from detvis.commands.check import REFUSED_BY_A_MASTER
from detvis.commands.reports import check_report
from detvis.config.determined_keys import read_determined_keys
from detvis.config.files import config_text, parse_overrides, read_as_a_master, read_config
from detvis.config.master_rules import misreadings, refusals, weaknesses
from detvis.config.search_space import ranges
from detvis.config.yaml_words import may_have_lost_words, with_words
from tests.cluster import expconf, recorded
from tests.support import ROOT, SHIPPED

SINGLE, SEARCH = ROOT / "distributed.yaml", ROOT / "configs/classifier/adaptive.yaml"
CHANGES = """
    resources.shm_size=16 gb | resources.shm_size=1024 | resources.priority=0
    resources.priority=5 | resources.resource_pool=on | resources.resource_pool=gpus
    resources.is_single_node=yes | resources.max_slots=many | resources.weight=2
    name=no | name=2027 | description=y | labels=cats | labels=[cats, on] | labels=[cats]
    workspace=a | max_restarts=-1 | max_restarts=0 | scheduling_unit=0 | debug=yes | debug=1
    checkpoint_policy=latest | checkpoint_policy=none | perform_initial_validation=off
    reproducibility.experiment_seed=4294967296 | reproducibility.experiment_seed=4294967295
    bind_mounts=[{host_path: data, container_path: /data}] | bind_mounts=[{host_path: /data}]
    bind_mounts=[{host_path: /data, container_path: ., read_only: yes}]
    bind_mounts=[{host_path: /data, container_path: data, readonly: true}]
    bind_mounts=[{host_path: /data, container_path: data, read_only: yes}]
    bind_mounts={host_path: /data, container_path: /data}
    environment.image=a | environment.image={cuda: a} | environment.images=a
    environment.environment_variables=[A=no] | environment.environment_variables={A: b}
    environment.environment_variables=A=1 | environment.environment_variables={cuda: [A=1]}
    log_policies=[{name: a, pattern: b}, {name: a, pattern: c}] | log_policies=[{pattern: b}]
    log_policies=[{name: a, pattern: b, action: stop}] | log_policies=[{name: a}]
    checkpoint_storage={type: s3} | checkpoint_storage={type: s3, bucket: a}
    checkpoint_storage={type: nfs} | checkpoint_storage={save_trial_best: 2}
    searcher.name=null | searcher.name=adaptive | searcher.name=random | searcher.max_time=null
    searcher.max_trials=4 | searcher.max_trials=null | searcher.num_rungs=2 | searcher.mode=fast
    searcher.unit=epochs | searcher.source_trial_id=abc | searcher.smaller_is_better=no
    hyperparameters.lr={type: double, minval: 1, maxval: 1}
"""


@pytest.mark.parametrize("path", [SINGLE, SEARCH], ids=["single", "search"])
def test_check_refuses_what_the_schemas_refuse(path, shared):
    verdicts = {}
    for change in filter(None, map(str.strip, CHANGES.replace("\n", "|").split("|"))):
        overrides = parse_overrides([change])
        theirs = recorded.schemas().check(expconf.parse(config_text(read_config(path, overrides))))
        verdicts[change] = (bool(refusals(read_as_a_master(path, overrides))), bool(theirs))

    assert [change for change, (ours, theirs) in verdicts.items() if ours != theirs] == []
    assert 15 < sum(ours for ours, _ in verdicts.values()) < len(verdicts) - 15


def test_check_finds_nothing_in_the_shipped_configs():
    for path in SHIPPED:
        read, ours = read_as_a_master(path), read_config(path)

        assert [*refusals(read), *misreadings(read, ours, ours), *weaknesses(ours)] == [], path


def test_an_earlier_config_still_trains_and_is_told_what_to_change(classifier, tmp_path):
    config = read_config(classifier.config, classifier.overrides(max_batches=1))
    config |= {"entrypoint": config["entrypoint"].removeprefix("exec "), "log_policies": None}
    config["resources"]["shm_size"] = "16 gb"
    (tmp_path / "old.yaml").write_text(config_text(config).replace("epochs: 3", "epochs: 010"))

    result = detvis.check(tmp_path / "old.yaml", sheet=tmp_path / "sheet.jpg")

    assert result.ok
    assert REFUSED_BY_A_MASTER in [problem["kind"] for problem in result.problems]
    report = check_report(result)
    assert "resources.shm_size should be a valid integer. Write a number of bytes" in report
    assert "reads hyperparameters.epochs as 8, and not as 10" in report
    assert "Put `exec`" in report
    assert report.endswith("but not on a cluster.")
    (line,) = [line for line in report.splitlines() if "Add this line" in line]
    config |= expconf.parse(line.partition("line: ")[2])
    assert config["log_policies"] == read_config(SINGLE)["log_policies"]
    assert detvis.train(tmp_path / "old.yaml", slots=0, out=tmp_path / "run").finished


def test_a_word_for_a_boolean_means_here_what_it_means_to_a_master():
    config = read_config(SINGLE, parse_overrides(["searcher.smaller_is_better=no"]))

    assert read_determined_keys(config).smaller_is_better is False


def test_the_order_of_the_lines_does_not_change_a_searchs_draws():
    hparams = read_config(SEARCH)["hyperparameters"]

    assert list(ranges(hparams)) == list(ranges(dict(reversed(hparams.items()))))


WORDS = st.sampled_from(["yes", "No", "y", "N", "on", "OFF", "cat", "true"])
VALUES = st.recursive(
    WORDS | st.booleans() | st.integers(0, 3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["yes", "no", "cat"]), inner, max_size=3)
    ),
)


@given(VALUES)
def test_words_come_back_as_they_were_written(value):
    written = {"data": {"key": value}}
    read = expconf.parse(config_text(written))

    assert repr(expconf._through_json(with_words(read, written))) == repr(
        expconf._through_json(written)
    )
    assert may_have_lost_words(read) or read == written


def test_words_come_back_from_a_hyperparameters_long_forms():
    written = {
        "a": {"type": "const", "val": "no"},
        "b": {"type": "categorical", "vals": ["x", "y"]},
    }

    assert with_words({"a": False, "b": True}, written) == {"a": "no", "b": "y"}
    assert with_words({"a": True, "b": "x"}, written) == {"a": True, "b": "x"}
