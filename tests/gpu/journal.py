"""A pytest plugin that writes down each outcome at once, so that it outlives a killed process."""

import json
import os


def write(name, outcome, detail=""):
    with open(os.environ["GPU_TEST_JOURNAL"], "a") as journal:
        print(json.dumps([name, outcome, detail]), file=journal)


def pytest_collection_finish(session):
    for item in session.items:
        write(item.nodeid, "waiting")


def pytest_runtest_logstart(nodeid):
    write(nodeid, "running")


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        write(report.nodeid, report.outcome, report.longreprtext)
