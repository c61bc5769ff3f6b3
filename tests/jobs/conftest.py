from itertools import count

import pytest

import commbench
from made_up_traces import write


@pytest.fixture(scope="session")
def jobs_of(tmp_path_factory):
    """Imports traces, and reads the stored jobs back."""
    root, numbers = tmp_path_factory.mktemp("jobs"), count()

    def imported(traces, **options):
        folder = root / str(next(numbers))
        commbench.import_logs(write(folder / "traces", traces), folder / "out", **options)
        return commbench.load(folder / "out")

    return imported


@pytest.fixture(scope="session")
def job_of(jobs_of):
    def imported(traces, **options):
        (job,) = jobs_of(traces, **options)
        return job

    return imported
