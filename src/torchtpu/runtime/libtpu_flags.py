"""The flags in `LIBTPU_INIT_ARGS` that a job needs. Nothing here imports JAX."""

import os
import re

VARIABLE = "LIBTPU_INIT_ARGS"
# With the barrier, libtpu refuses ranks that run different programs. JAX turns it on.
_LAUNCH_BARRIER = "xla_tpu_use_enhanced_launch_barrier"
# It turns authentication off, so only the user may set it.
_PLAIN_GRPC = "slicebuilder_use_insecure_grpc"
# It lists the flags that libtpu need not know.
_MAY_BE_UNKNOWN = "undefok"


def for_a_job() -> str:
    """The user's flags and ours."""
    return " ".join([*_all_but(_LAUNCH_BARRIER), f"--{_LAUNCH_BARRIER}=false"])


def remedy_for_failed_handshake() -> str:
    remedy = "Check that every rank can reach the others' TPU_PROCESS_ADDRESSES."
    if not {f"--{_PLAIN_GRPC}", f"--{_PLAIN_GRPC}=true"}.isdisjoint(_all_but()):
        return remedy
    return (
        f"{remedy} From release 0.0.48, libtpu's handshake also hangs where the hosts cannot "
        f"authenticate each other with Google's ALTS. Adding --{_PLAIN_GRPC}=true to {VARIABLE} "
        "gets past that, but then the connections that set up the slice are neither authenticated "
        "nor encrypted: anyone who can reach a rank's TPU_PROCESS_PORT could read or disturb them. "
        "Do that only on a private network."
    )


def affecting_programs() -> str:
    """Without those that only concern how ranks meet, so that a job can use any machine's cache."""
    return " ".join(_all_but(_LAUNCH_BARRIER, _PLAIN_GRPC, _MAY_BE_UNKNOWN))


def _all_but(*names: str) -> list[str]:
    flags = os.environ.get(VARIABLE, "").split()
    return [flag for flag in flags if not any(_sets(flag, name) for name in names)]


def _sets(flag: str, name: str) -> bool:
    return bool(re.fullmatch(f"--?(no)?{name}(=.*)?", flag))
