"""Another name for torchtpu.pallas."""

import sys

from torchtpu import pallas

sys.modules[__name__] = pallas
