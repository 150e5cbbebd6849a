import json

import pytest

from torchrec_io.cli import main


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        out, errors = capsys.readouterr()
        return json.loads(out) if "--json" in arguments else out + errors

    return run
