import os
import shutil

import pytest


@pytest.fixture(scope="session", autouse=True)
def own_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    os.environ.update(FUMEHOOD_HOME=str(home), XDG_CONFIG_HOME=str(home))
    yield
    shutil.rmtree(home, ignore_errors=True)
