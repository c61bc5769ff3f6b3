"""Runs its arguments as srun does: a helper releases the allocation if the launcher dies."""

import multiprocessing
import subprocess
import sys
from pathlib import Path


def release():
    multiprocessing.parent_process().join()
    Path("released").touch()


multiprocessing.get_context("fork").Process(target=release, daemon=True).start()
subprocess.run(sys.argv[1:])
