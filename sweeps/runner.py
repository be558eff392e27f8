"""Runs cases in forked workers, so that a crash or a hang costs one case."""

import collections
import gc
import itertools
import math
import multiprocessing
import multiprocessing.connection
import time

import torch

from sweeps.cases import Outcome, run_case

_SECONDS_PER_CASE = 900


def _serve(connection, cases, run):
    torch.set_num_threads(1)
    gc.freeze()  # Or each full collection walks all of the databases.
    while (index := connection.recv()) is not None:
        connection.send(run(cases[index]))


class _Worker:
    def __init__(self, cases, run):
        self.connection, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("fork")  # The parent never starts the device.
        self.process = context.Process(target=_serve, args=(theirs, cases, run), daemon=True)
        self.process.start()
        theirs.close()
        self.cases_started = 0

    def start(self, indices):
        self.index, *self.later = indices
        self.cases_started += 1
        self.deadline = time.monotonic() + _SECONDS_PER_CASE
        self.connection.send(self.index)


def run_all(cases, jobs, run=run_case, cases_per_worker=math.inf):
    """Yield each case's outcome as it finishes."""
    # An entry's cases share most of their programs, so one worker takes them all.
    by_entry = itertools.groupby(range(len(cases)), lambda index: cases[index].entry)
    waiting = collections.deque(list(indices) for _, indices in by_entry)
    idle, busy = [], []
    while waiting or busy:
        while waiting and len(busy) < jobs:
            busy.append(idle.pop() if idle else _Worker(cases, run))
            busy[-1].start(waiting.popleft())
        ready = multiprocessing.connection.wait([worker.connection for worker in busy], 5)
        for worker in list(busy):
            if worker.connection not in ready:
                if time.monotonic() > worker.deadline:
                    worker.process.kill()
                continue
            busy.remove(worker)
            try:
                outcome = worker.connection.recv()
                if worker.later or worker.cases_started < cases_per_worker:
                    idle.append(worker)
                else:
                    worker.process.kill()
            except EOFError:
                worker.process.join()
                case = cases[worker.index]
                message = f"the worker died or hung (exit code {worker.process.exitcode})"
                outcome = Outcome(case.suite, case.entry, case.check, "fail", message=message)
            if worker.later:
                waiting.appendleft(worker.later)
            yield outcome
    for worker in idle:
        worker.process.kill()
