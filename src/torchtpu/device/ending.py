"""The end of the process: errors that nothing has read are told, and other threads are stopped."""

import atexit
import sys
import threading
import traceback

from torchtpu.native import core
from torchtpu.programs import compile_pool

_MOST_ERRORS_SHOWN = 3


def watch() -> None:
    """Call it after importing JAX, whose own exit handler then runs later."""
    atexit.register(_finish, _AfterAllHandlers())


def _finish(_: object) -> None:
    if core().is_in_bad_fork():
        return
    try:
        if not hasattr(sys, "last_value"):  # Or the script has failed already.
            _tell_unread_errors()
    finally:
        compile_pool.close()


def _tell_unread_errors() -> None:
    try:
        core().synchronize()
    except Exception as error:
        _tell("the script", error)
        core().fail_at_exit()
    # As with an exception in a thread, these leave the exit status alone.
    errors = core().take_unreported()
    for each in errors[:_MOST_ERRORS_SHOWN]:
        _tell("a thread" if len(errors) == 1 else f"one of {len(errors)} threads", each)


def _tell(who: str, error: BaseException) -> None:
    text = "".join(traceback.format_exception_only(error))
    print(f"torchtpu: {who} ended before it read this error:\n{text}", end="", file=sys.stderr)


class _AfterAllHandlers:
    """`atexit` lets go of arguments after its last handler, which may need a daemon thread."""

    def __del__(self) -> None:
        if threading.current_thread() is threading.main_thread() and not core().is_in_bad_fork():
            core().stop_other_threads()
