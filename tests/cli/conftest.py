import shutil

import pytest

from tests.support.shell import SOURCE, mail


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mail")
    mail(3000, SOURCE, seed=1).to_csv(folder / "holdout.csv", index=False)
    for name, share in (("quiet", SOURCE), ("shifted", 0.6)):
        mail(2000, share, seed=2).drop(columns="kind").to_csv(folder / f"{name}.csv", index=False)
    return folder


@pytest.fixture(autouse=True)
def files(originals, tmp_path, monkeypatch):
    """A working folder with a holdout, a quiet batch and a shifted one."""
    monkeypatch.chdir(shutil.copytree(originals, tmp_path, dirs_exist_ok=True))
    return tmp_path
