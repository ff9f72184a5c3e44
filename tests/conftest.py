import fcntl
import gc
import os
import signal
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models, and many processes
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

import pytest
from hypothesis import settings

from hecopipe.model.library import configure_libraries

# In a background job these are ignored, and would be by the commands that tests interrupt.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)
configure_libraries()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Put the slow tests first, so that the workers end together. Those marked `alone` go before
    them, while there is no long test to wait for."""
    items.sort(key=lambda item: item.path.parent.name != "services")
    items.sort(key=lambda item: not item.get_closest_marker("alone"))


def pytest_collection_finish():
    """As in a service: an export collects after each shard, and would walk all the libraries."""
    gc.freeze()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """A test marked `alone` waits until no other runs, outside its time limit."""
    if not hasattr(item.config, "workerinput"):
        return (yield)
    shared = Path(item.config.option.basetemp).parent
    with (shared / "queue").open("w") as queue, (shared / "processor").open("w") as processor:
        fcntl.flock(queue, fcntl.LOCK_EX)  # or the others would never leave a gap
        fcntl.flock(processor, fcntl.LOCK_EX if item.get_closest_marker("alone") else fcntl.LOCK_SH)
        fcntl.flock(queue, fcntl.LOCK_UN)
        return (yield)


@pytest.fixture(
    params=[pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("cpu", "cuda")]
)
def device(request):
    """Each device in turn. scripts/gpu-check selects the tests that use this by their mark."""
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return torch.device(request.param)


@pytest.fixture(scope="session")
def tiny_gpt2(tmp_path_factory):
    from support.models import write_model

    return write_model(tmp_path_factory.mktemp("tiny gpt2"), "gpt2")


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "sums.txt"
    path.write_text("".join(f"{a} and {b} make {a + b}.\n" for a in range(9) for b in range(9)))
    return path


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """A scheduler and four nodes, shared by all tests that do not harm them."""
    from support.cluster import Cluster

    with Cluster(tmp_path_factory.mktemp("cluster")) as running:
        running.start_scheduler()
        for index in range(4):
            running.start_node(f"node-{index}")
        running.wait_for_nodes(4)
        yield running
