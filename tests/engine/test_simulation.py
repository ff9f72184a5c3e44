"""A quick share of the fault simulation. tests/simulate.py runs the whole."""

import pytest

from support.virtual.simulation import LAYOUTS, Simulator

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def simulator(tmp_path_factory):
    return Simulator(tmp_path_factory.mktemp("simulation"))


@pytest.mark.parametrize(("seed", "layout"), list(enumerate(LAYOUTS)))
def test_a_job_under_faults_ends_as_an_undisturbed_one_does(simulator, seed, layout):
    assert simulator.check(layout, seed, faults=12).faults.total() >= 8


def test_a_seed_replays(simulator):
    first, second = (simulator.run("pgc-fresh", 1, faults=10) for _ in range(2))
    assert first.faults.total() >= 10
    assert first.trace == second.trace
