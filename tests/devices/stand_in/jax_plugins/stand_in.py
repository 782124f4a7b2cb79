"""A second CPU client, which jax finds as it would a vendor's plugin. `STAND_IN` makes it a difficult one."""

import os
import time

from jax.extend.backend import register_backend_factory
from jaxlib import xla_client


def make_client():
    mode, _, detail = os.environ.get("STAND_IN", "").partition(":")
    if mode == "slow":
        time.sleep(60)
    if mode == "broken" or (mode == "exclusive" and detail != str(os.getpid())):
        raise RuntimeError("the device cannot be opened")
    os.environ["STAND_IN_SAW"] = os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "")
    return xla_client.make_cpu_client(num_devices=2)


def initialize():
    register_backend_factory("stand_in", make_client, priority=-1, fail_quietly=False)
