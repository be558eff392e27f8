"""Another name for torchtpu.pallas."""

from torchtpu.pallas import *  # noqa: F403
from torchtpu.pallas import __all__ as __all__
