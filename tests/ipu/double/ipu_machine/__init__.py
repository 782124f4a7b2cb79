"""A stand-in for what lies beneath PopTorch's Python: its native core, PopART and the IPUs.

It follows the rules that their C++ has, and computes on the CPU. FAKE_IPUS is the number of IPUs.
"""

import collections
import os

sessions = []
"""Every program that was compiled."""
attached = {}
"""How many IPUs each attached program holds."""
transfers = collections.Counter()
failures = {}
"""Exceptions to raise, under "compile" or "run"."""
programs = {}
"""The executable cache, and exported executables."""


class Error(Exception):
    pass


class RecoverableError(Error):
    recovery_action = None


class UnrecoverableError(Error):
    pass


def ipu_count():
    return int(os.environ.get("FAKE_IPUS", "0"))


def reset():
    for record in (sessions, attached, transfers, failures, programs):
        record.clear()
