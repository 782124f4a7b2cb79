"""A strict stand-in for the Python of PopTorch 3.4: it refuses what PopTorch refuses. See also `ipu_machine`."""

import os
import sys

from ipu_machine import Error, RecoverableError, UnrecoverableError, ipu_count  # noqa: F401

from poptorch import optim  # noqa: F401
from poptorch._executor import inferenceModel, trainingModel  # noqa: F401
from poptorch._ops import *  # noqa: F403
from poptorch._options import *  # noqa: F403

__version__ = "3.4.0-double"

sys.excepthook = lambda *exception: None
os.environ.setdefault("RDMAV_FORK_SAFE", "1")


def ipuHardwareIsAvailable(num_ipus=1):
    return num_ipus <= ipu_count()


def ipuHardwareVersion():
    assert ipuHardwareIsAvailable(), "Failed to query IPU version"
    return 2
