"""Cases from `optim_db`: a few steps of each configuration, comparing parameters and state."""

import copy
import functools

import torch
from torch.testing._internal.common_optimizers import optim_db

from sweeps.cases import Case, on_cpu
from sweeps.compare import assert_agree, doubled

_STEPS = 4
_MATRICES = ((5, 4), (3, 5))
_OTHER_SHAPES = ((4,), ())


def cases():
    for info in optim_db:
        if not info.only_supports_sparse_grads:
            for check in ("default", "foreach", "fused"):
                if check == "default" or check in info.supported_impls:
                    trials = functools.partial(_trials, info, check)
                    yield Case("optimizers", info.name, check, trials)


def _trials(info, check):
    shapes = _MATRICES if info.name == "Muon" else _MATRICES + _OTHER_SHAPES
    for configuration in info.optim_inputs_func(device="cpu"):
        options = configuration.kwargs | ({} if check == "default" else {check: True})
        starts, targets = ([torch.randn(shape) for shape in shapes] for _ in range(2))
        yield functools.partial(_compare, info, options, starts, targets)


def _compare(info, options, starts, targets):
    train = functools.partial(_train, info, options)
    try:
        expected = on_cpu(train, "cpu", starts, targets)
        actual = train("tpu", starts, targets)
        assert_agree(actual, expected, exact_run=lambda: train("cpu", *doubled((starts, targets))))
    except Exception as error:
        error.add_note(str(options))
        raise


def _train(info, options, device, starts, targets):
    params = [start.to(device, copy=True).requires_grad_() for start in starts]
    targets = [target.to(device) for target in targets]
    optimizer = info.optim_cls(params, **copy.deepcopy(options))

    def closure():
        optimizer.zero_grad()
        gaps = [param - target for param, target in zip(params, targets, strict=True)]
        loss = sum((gap * gap + gap.sin()).sum() for gap in gaps)
        loss.backward()
        return loss

    for _ in range(_STEPS):
        optimizer.step(closure)
    # LBFGS keeps a history whose length depends on rounding.
    states = [] if info.step_requires_closure else [optimizer.state[param] for param in params]
    return params, states
