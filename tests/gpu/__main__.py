"""Runs the groups of groups.toml, in order and side by side, until the time is up.

It exits with 1 if a test failed or none passed. What the time left out is only listed.
"""

import argparse
import collections
import concurrent.futures
import json
import os
import pathlib
import subprocess
import sys
import time
import tomllib

import psutil

TESTS = pathlib.Path(__file__).resolve().parents[1]
LOGS = TESTS.parent / "build" / "gpu-tests"
GROUPS = tomllib.loads((TESTS / "gpu" / "groups.toml").read_text())
LEAST_SECONDS = 10  # Starting pytest and JAX takes most of that.
PROCESS_BYTES = 3 * 2**30  # Of RAM, with CUDA's libraries and the compiler.
MOST_SHOWN = 3  # Failures of a group. After a fault on the GPU, the later ones repeat the first.


def device_count():
    """Asked in another process, so that this one holds no GPU."""
    command = [sys.executable, "-c", "import jax; print(jax.device_count())"]
    return int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def run(name, deadline, arguments):
    """pytest's exit status or None if time ran out, and each test's outcome with its details."""
    group, journal = GROUPS[name], LOGS / f"{name}.jsonl"
    journal.write_text("")
    command = [sys.executable, "-m", "pytest", "-p", "gpu.journal", "-p", "no:cacheprovider"]
    command += ["-v", "--tb=short", "--durations=0", "-m", group.get("markers", ""), *arguments]
    command += [f"tests/{test}" for test in group["tests"]]
    environment = os.environ | group.get("environment", {}) | {"GPU_TEST_JOURNAL": str(journal)}
    environment["PYTHONPATH"] = os.pathsep.join([str(TESTS), os.environ.get("PYTHONPATH", ".")])
    with open(LOGS / f"{name}.log", "w") as log:
        process = psutil.Popen(command, cwd=TESTS.parent, env=environment, stdout=log, stderr=log)
        try:
            status = process.wait(max(deadline - time.monotonic(), 0))
        except psutil.TimeoutExpired:
            status = None
            for each in (*process.children(recursive=True), process):
                each.kill()
            process.wait()
    entries = map(json.loads, journal.read_text().split("\n")[:-1])
    return status, {test: (outcome, detail) for test, outcome, detail in entries}


def attempt(name, deadline, arguments):
    """The group's counts of outcomes, and a note on how it ended. It prints what went wrong."""
    if deadline - time.monotonic() < LEAST_SECONDS:
        return collections.Counter(), "not started: no time was left"
    needed = GROUPS[name].get("devices", 1)
    if needed > 1 and os.environ.get("JAX_PLATFORMS") != "cpu" and device_count() < needed:
        return collections.Counter(), f"not started: it needs {needed} GPUs"

    started = time.monotonic()
    status, tests = run(name, deadline, arguments)
    counts = collections.Counter(outcome for outcome, _ in tests.values())
    note = f"{time.monotonic() - started:.0f} s"
    faults = [f"{test}\n{text}" for test, (outcome, text) in tests.items() if outcome == "failed"]
    last = "".join(f" in {test}" for test, (outcome, _) in tests.items() if outcome == "running")
    if status is None:
        note += f"; time ran out{last}"
    elif last or (status not in (0, 5) and not faults) or status < 0:  # 5: it selected no test.
        counts.update(failed=1, running=-counts["running"])
        note += f"; pytest ended with status {status}{last}"
        faults.insert(0, f"{name}{last}\n{(LOGS / f'{name}.log').read_text()[-1500:]}")
    shown = "".join(
        f"\nFAILED {fault[:300]}{fault[300:][-1200:]}\n" for fault in faults[:MOST_SHOWN]
    )
    print(f"{shown}{name}: {counts['passed']} passed, {counts['failed']} failed, {note}")
    return counts, note


def summarize(results):
    print(f"\n{'':16}passed  failed skipped not run")
    for name, (counts, note) in results.items():
        numbers = [counts[outcome] for outcome in ("passed", "failed", "skipped")]
        numbers.append(counts["waiting"] + counts["running"])
        print(f"{name:16}" + "".join(f"{n if counts else '':6}  " for n in numbers) + note)
    print(f"\nEach group's output is in {LOGS}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("groups", nargs="*", help=f"of {', '.join(GROUPS)}; by default all")
    parser.add_argument("--seconds", type=float, default=570)
    parser.add_argument("--cpu", action="store_true", help="rehearse on virtual CPU devices")
    parser.add_argument("-k", default="", help="as for pytest")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(unknown)}. Choose from {', '.join(GROUPS)}.")
    if options.cpu:
        os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

    LOGS.mkdir(parents=True, exist_ok=True)
    names, deadline = options.groups or list(GROUPS), time.monotonic() + options.seconds
    workers = min(len(os.sched_getaffinity(0)), psutil.virtual_memory().total // PROCESS_BYTES)
    with concurrent.futures.ThreadPoolExecutor(max(workers, 1)) as pool:
        attempts = pool.map(lambda name: attempt(name, deadline, ["-k", options.k]), names)
        results = dict(zip(names, attempts, strict=True))
    summarize(results)
    if options.cpu:
        print("This was a rehearsal: nothing ran on a GPU.")
    total = sum((counts for counts, _ in results.values()), collections.Counter())
    return total["failed"] > 0 or total["passed"] == 0


if __name__ == "__main__":
    sys.exit(main())
