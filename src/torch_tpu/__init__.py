"""Another name for torchtpu."""

from torchtpu import *  # noqa: F403
from torchtpu import __all__ as __all__
