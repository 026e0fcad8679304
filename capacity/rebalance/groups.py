"""Finds the pools that can exchange volumes."""

import numpy as np

from capacity.rebalance.cluster import Cluster, Ints, Mask
from capacity.rebalance.refusals import Refusals


def find_groups(cluster: Cluster, refusals: Refusals, usable: Mask) -> list[Ints]:
    """Two pools are in one group if a volume on one suits the other, ignoring free space and whether it is pinned.

    For speed, only a group's smallest and largest volume of each kind are tried, and only on pools outside the group.
    """
    label = np.arange(len(cluster.pools))
    volumes = np.flatnonzero(usable[cluster.home])
    volumes = volumes[np.lexsort((cluster.size_bytes[volumes], cluster.kind[volumes]))]
    for of_kind in np.split(volumes, np.flatnonzero(np.diff(cluster.kind[volumes])) + 1):
        for order in (of_kind, of_kind[::-1]):
            waiting = order
            while len(waiting):
                volume = int(waiting[0])
                own = label[cluster.home[volume]]
                for target in refusals.candidates(volume, usable & (label != own)).tolist():
                    if label[target] != own and refusals.suits(volume, target):
                        label[label == label[target]] = own
                waiting = waiting[label[cluster.home[waiting]] != own]
    return [np.flatnonzero(usable & (label == each)) for each in dict.fromkeys(label[usable].tolist())]
