import uuid

import pytest


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    """Away from the project's cluster.yaml, so that commands work in this process."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def server():
    pytest.importorskip("moto")
    with pytest.importorskip("s3_server").serving() as running:
        yield running


@pytest.fixture
def url(server):
    """Of an output in a new bucket."""
    server.mend()
    server.fs.mkdir(bucket := uuid.uuid4().hex)
    return f"s3://{bucket}/out"
