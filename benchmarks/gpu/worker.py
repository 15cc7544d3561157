"""Measurements run in another process, which is replaced if one fails or takes too long.

A fault on a GPU spoils every later call of its process, and a kernel cannot be interrupted.
"""

import concurrent.futures
import multiprocessing
import time

MOST_SECONDS = 90  # For one measurement, with its compiling.
LEAST_SECONDS = 5


class Worker:
    def __init__(self, seconds):
        self.failures = 0
        self._pool = None
        self._end = self._deadline = time.monotonic() + seconds

    def allow(self, share):
        """The next measurements may take this share of the time that is left."""
        now = time.monotonic()
        self._deadline = now + share * (self._end - now)

    def __call__(self, function, *arguments):
        """What the function returns, or a sentence on why it did not."""
        seconds = min(self._deadline - time.monotonic(), MOST_SECONDS)
        if seconds < LEAST_SECONDS:
            return "not run: no time was left"
        if self._pool is None:
            spawn = multiprocessing.get_context("spawn")
            self._pool = concurrent.futures.ProcessPoolExecutor(1, spawn)
        future = self._pool.submit(function, *arguments)
        if not concurrent.futures.wait([future], seconds).done:
            self.stop()
            return f"stopped after {seconds:.0f} s"
        if error := future.exception():
            self.failures += 1
            self.stop()
            return f"failed: {type(error).__name__}: {' '.join(str(error).split())[:400]}"
        return future.result()

    def stop(self):
        for process in multiprocessing.active_children():
            process.kill()
        if self._pool is not None:
            self._pool.shutdown()
        self._pool = None
