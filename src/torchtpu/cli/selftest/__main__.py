"""Runs the one check that it is given the name of. Its last line of output is the finding."""

import os
import sys
import warnings

import torch.distributed as dist

from torchtpu.cli.selftest import CHECKS, FINDING

warnings.filterwarnings("ignore", "The tpu device is not running on a TPU")
run, needs_ranks = CHECKS[sys.argv[1]]
if needs_ranks:
    dist.init_process_group("tpu_dist")
finding = run()
if os.environ.get("RANK", "0") == "0":
    print(f"\n{FINDING}{finding or ''}")
if needs_ranks:
    dist.destroy_process_group()
