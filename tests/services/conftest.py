from functools import cache

import pytest

from support.traps import TrappedCluster


@pytest.fixture(scope="session")
def _trapped(tmp_path_factory):
    with TrappedCluster(tmp_path_factory.mktemp("trapped")) as cluster:
        yield cluster.start_all("abcd", "--grace-seconds=6")


@pytest.fixture
def trapped(_trapped):
    """A scheduler and the nodes a to d, which a test may harm."""
    _trapped.heal()
    return _trapped


@pytest.fixture(scope="session")
def undisturbed_run(cluster, tiny_gpt2, text_file, tmp_path_factory):
    @cache
    def run(*options):
        out = tmp_path_factory.mktemp("undisturbed")
        result = cluster.train(tiny_gpt2, text_file, out, *options)
        assert result.returncode == 0, result.stderr
        return out

    return run
