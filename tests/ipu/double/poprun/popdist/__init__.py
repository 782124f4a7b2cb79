"""A stand-in for PopDist, as in the second of two processes that poprun has started, with two replicas each."""


def isPopdistEnvSet():
    return True


def getNumInstances():
    return 2


def getInstanceIndex():
    return 1


def getNumLocalReplicas():
    return 2


def getNumIpusPerReplica():
    return 2
