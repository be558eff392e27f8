"""Speed and memory, as ratios between contenders measured in one sitting."""

import os

# The rivals' JAX starts libtpu too, if it is installed.
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ.setdefault("JAX_PLATFORMS", "cpu")
