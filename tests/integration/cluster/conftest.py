import pytest

from tests.cluster.master import Master
from tests.cluster.scenario import CREDENTIALS


@pytest.fixture
def master(shared, tmp_path, monkeypatch):
    for name, value in (CREDENTIALS | {"XDG_CONFIG_HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("DET_MASTER", raising=False)
    with Master(tmp_path / "storage") as server:
        yield server
        server.shutdown()
