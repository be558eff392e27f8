"""The ops that the host works out from known integers give the bits that the device gives."""

import functools

import torch

from sweeps import operators
from sweeps.cases import Case, NotApplicable, on_cpu
from sweeps.compare import copied, tensors_in
from torchtpu.planning import known_values

_COMPOSED = ("__getitem__", "ones_like", "full", "zeros", "diff", "count_nonzero", "to", "tile")


def cases():
    for suite, info in operators.entries():
        if info.name in (*known_values.FAMILIES, *_COMPOSED):
            for dtype in (torch.int64, torch.int8, torch.uint8, torch.bool):
                if dtype in info.supported_dtypes("cpu"):
                    trials = functools.partial(operators.trials, info, _run, dtype)
                    yield Case(f"{suite} known", info.full_name, str(dtype)[6:], trials)


def _run(info, call, sample):
    args, kwargs = copied(call, "cpu")
    on_cpu(info.op, *args, **kwargs)

    def results(is_on):
        with known_values.switched(is_on):
            args, kwargs = operators.on_device(info, call)
            return [(x.shape, x.cpu()) for x in tensors_in(info.op(*args, **kwargs))]

    before = torch.tpu.stats().host_ops
    on_host = results(True)
    if torch.tpu.stats().host_ops == before:
        raise NotApplicable
    torch.testing.assert_close(on_host, results(False), rtol=0, atol=0, equal_nan=True)
