"""Keeps what tracing found on disk, so that a later process traces only what it must compile."""

import dataclasses
import functools
import pickle
from collections.abc import Callable
from typing import Any

import torch

from torchtpu.cache import disk
from torchtpu.graph import afresh, transcript
from torchtpu.graph.step import Step, Traced
from torchtpu.native.protocol import Record
from torchtpu.runtime.digest import digest
from torchtpu.runtime.lru import Lru

_in_memory: Lru[int, Record] = Lru(8192)


def plan_for(key: int, trace: Callable[[], Record]) -> Record:
    """`trace` may be kept for as long as the plan, so it must hold no device tensor."""
    if known := _in_memory.get(key):
        return known
    if saved := disk.load_plan(key):
        retrace = functools.cache(functools.partial(_trace_late, trace))
        return _in_memory.put(key, _with(pickle.loads(saved), traced=retrace))
    with transcript.written() as done:
        record = trace()
    if done.ran_outside_code and isinstance(record.step, Step):
        record = _with(record, digest=digest(record.step.digest, done.events))
    # A saved plan must come out the same whenever it is traced. `check_numbers` is a closure.
    if not (done.ran_outside_code or done.may_read_default_dtype or record.check_numbers):
        disk.store_plan(key, pickle.dumps(_with(record, traced=None)))
    return _in_memory.put(key, record)


def _with(record: Record, **changes: Any) -> Record:
    if not isinstance(record.step, Step):
        return record
    return dataclasses.replace(record, step=dataclasses.replace(record.step, **changes))


def _trace_late(trace: Callable[[], Record]) -> Traced:
    with afresh.thread_state(), torch.no_grad(), transcript.written():
        step = trace().step
    assert isinstance(step, Step)
    return step.traced()
