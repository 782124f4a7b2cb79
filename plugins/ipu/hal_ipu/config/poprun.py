"""What `poprun` has decided, if it started this process."""

from __future__ import annotations

import importlib
import importlib.util
from typing import NamedTuple


class Launch(NamedTuple):
    """A poprun launch: the processes, the replicas in each process, and the IPUs in each replica."""

    processes: int
    replicas: int
    ipus_per_replica: int


def launch() -> Launch | None:
    """The launch, as the SDK's PopDist library reports it."""
    if importlib.util.find_spec("popdist") is None:
        return None
    try:
        popdist = importlib.import_module("popdist")
    except ImportError:  # The SDK is not enabled, as it would be under poprun.
        return None
    if not popdist.isPopdistEnvSet():
        return None
    return Launch(popdist.getNumInstances(), popdist.getNumLocalReplicas(), popdist.getNumIpusPerReplica())
