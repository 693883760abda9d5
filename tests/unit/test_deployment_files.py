"""The Dockerfile, its lock file, and the master's config. No Docker engine is needed."""

import argparse
import importlib
import re
import shlex
import sys
from pathlib import Path
from types import ModuleType

import pytest
from determined import cli as det_cli
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from detvis.config.files import read_config
from tests.support import ROOT, optional


def test_the_lock_has_one_version_of_each_package_that_the_project_asks_for():
    project = optional("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    ours, *others = map(Requirement, extras["image"])
    wanted = [*project["dependencies"], *(text for name in ours.extras for text in extras[name])]
    lines = (ROOT / "image-requirements.txt").read_text().splitlines()
    locked = dict(line.split("==") for line in lines if not line.startswith("#"))

    for requirement in [*map(Requirement, wanted), *others]:
        assert locked[canonicalize_name(requirement.name)] in requirement.specifier
    assert "image-requirements.txt" in (ROOT / "Dockerfile").read_text()


def test_dockerfile_has_rdma_libraries_sshd_and_the_gke_driver_paths():
    instructions = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
    packages = re.search(r"apt-get install (.*?)&&", instructions)[1].split()
    variables = dict(re.findall(r"^ENV (\w+)=(.*)", instructions, re.MULTILINE))

    assert {"libibverbs1", "ibverbs-providers", "librdmacm1", "openssh-server"} <= set(packages)
    assert {"$PATH", "/usr/local/nvidia/bin"} <= set(variables["PATH"].split(":"))
    assert "/usr/local/nvidia/lib64" in variables["LD_LIBRARY_PATH"].split(":")


@pytest.fixture
def det_deploy(monkeypatch):
    """Only its AWS commands use pkg_resources, which current setuptools lacks."""
    monkeypatch.setitem(sys.modules, "pkg_resources", ModuleType("pkg_resources"))
    return importlib.import_module("determined.deploy.local")


def test_master_config_has_the_defaults_that_a_custom_config_replaces(det_deploy):
    config = read_config(ROOT / "cluster/master.yaml")

    assert config["db"] == det_deploy.cluster_utils.MASTER_CONF_DEFAULT["db"]
    assert config["checkpoint_storage"]["type"] == "shared_fs"


def test_documented_commands_that_start_a_master_parse_and_use_its_config(det_deploy):
    pages = "".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    commands = re.findall(r"det deploy (local (?:cluster|master)-up.*)", pages)
    parser = argparse.ArgumentParser()
    det_cli.add_args(parser, [det_deploy.cli.args_description])

    assert len(commands) >= 2
    for command in commands:
        arguments = parser.parse_args(shlex.split(command, comments=True))
        assert arguments.master_config_path == Path("cluster/master.yaml")
