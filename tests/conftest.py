import pytest
from hypothesis import settings

from commbench.core.machine import probe_machine
from driving import Started

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        machine = probe_machine()
        if not (machine.gpus and machine.torch_has_gpu):
            pytest.skip("needs a CUDA GPU and a CUDA build of torch")


@pytest.fixture
def started():
    with Started() as commands:
        yield commands
