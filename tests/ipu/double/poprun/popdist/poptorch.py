import poptorch

import popdist


def Options(ipus_per_replica=None):
    assert ipus_per_replica in (None, popdist.getNumIpusPerReplica()), "poprun was given another number"
    options = poptorch.Options()
    options.replicationFactor(popdist.getNumLocalReplicas())
    options.Distributed.configureProcessId(popdist.getInstanceIndex(), popdist.getNumInstances())
    return options
