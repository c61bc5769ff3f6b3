"""Forks a process for each set of variables, and has them all plan each suite with --dry-run."""

import json
import os
import socket
import sys
import traceback

import commbench.launch.follower
import commbench.launch.leader
import commbench.runner  # noqa: F401
from commbench.cli.main import main
from commbench.planning.suites import load_suite

ranks, suites = json.loads(sys.argv[1]), sys.argv[2:]
# Imports what planning needs once, and not in each of 16 processes.
for suite in suites:
    load_suite(suite, {})


def plan_all():
    for suite in suites:
        sys.argv[1:] = "run", suite, "--dry-run", "--format", "json", "--timeout", "30"
        try:
            main()
        except SystemExit as ending:
            if ending.code:
                return ending.code
    return 0


for variables in ranks:
    if os.fork() == 0:
        code = 3
        try:
            os.environ.update(variables)
            socket.gethostname = lambda: f"gpu{os.environ['STAND_IN_HOST']}"
            os.sched_getaffinity = lambda pid: set(json.loads(os.environ["STAND_IN_CORES"]))
            code = plan_all()
            sys.stdout.flush()
        except BaseException:
            traceback.print_exc()
        os._exit(code)
sys.exit(max(os.waitstatus_to_exitcode(os.wait()[1]) for _ in ranks))
