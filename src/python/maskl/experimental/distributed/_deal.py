"""Deals rows of tiles out to ranks: as many to each, of equal work, and needing few keys.

Bend a group's rows into a ring, and slide a window that holds half of them around it. On average the window holds half
of the work, so somewhere it very nearly does. That halves both tokens and work with only two cuts, and the halves are
halved in turn, which leaves about two runs of rows for each rank. A cut costs the keys that both sides then need.
Where one row is much of a rank's work, windows move in too coarse steps, and single rows are traded afterwards.
"""

from __future__ import annotations

from functools import reduce
from operator import or_

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

_NEARLY_AS_CHEAP = 1.02  # between cuts this alike in cost, the better balance decides
_MOST_GIVEN, _MOST_TAKEN = 128, 8192  # rows that a trade considers, which bound its table of pairs


def deal(work: Ints, kept: NDArray[np.bool_], ranks: int, tolerance: float) -> Ints:
    """The rank of each row. `kept` is [rows, columns], and the heaviest rank may pass the mean by `tolerance`."""
    dealer = _Dealer(work, kept, ranks, tolerance)
    dealer.split(np.arange(len(work)), 0, ranks)
    while dealer.trade():
        pass
    return dealer.owners


class _Dealer:
    def __init__(self, work: Ints, kept: NDArray[np.bool_], ranks: int, tolerance: float) -> None:
        self.owners = np.zeros(len(work), np.int64)
        self._ranks = ranks
        self._work = work
        self._keys = [int.from_bytes(row.tobytes(), "little") for row in np.packbits(kept, axis=1)]  # as sets of bits
        self._most_work = int(work.sum()) / ranks * (1 + tolerance)

    def split(self, rows: Ints, first_rank: int, ranks: int) -> None:
        if ranks == 1 or len(rows) <= 1:
            self.owners[rows] = first_rank
            return
        inner_ranks = (ranks + 1) // 2
        size = -(-len(rows) * inner_ranks // ranks)
        inner, outer = np.split(np.roll(rows, -self._best_window(rows, size, inner_ranks, ranks)), [size])
        self.split(np.sort(inner), first_rank, inner_ranks)
        self.split(np.sort(outer), first_rank + inner_ranks, ranks - inner_ranks)

    def _best_window(self, rows: Ints, size: int, inner_ranks: int, ranks: int) -> int:
        running = np.concatenate([[0], np.tile(self._work[rows], 2).cumsum()])
        total, held = running[len(rows)], running[size : size + len(rows)] - running[: len(rows)]
        peaks = np.maximum(held / inner_ranks, (total - held) / (ranks - inner_ranks))
        # Each halving that remains gets as much of the room that is left.
        allowed = total / ranks + (self._most_work - total / ranks) / (ranks - 1).bit_length()

        keys = [self._keys[row] for row in rows.tolist()]
        shared = np.array([(keys[at - 1] & keys[at]).bit_count() for at in range(len(keys))])
        costs = np.where(peaks <= max(allowed, peaks.min()), shared + np.roll(shared, -size), np.inf)
        return int(np.where(costs <= costs.min() * _NEARLY_AS_CHEAP, peaks, np.inf).argmin())

    def trade(self) -> bool:
        """Swaps a row of the heaviest rank for a lighter one, if that rank has too much work and a swap helps."""
        loads = np.bincount(self.owners, self._work, self._ranks)
        heaviest = int(loads.argmax())
        if loads[heaviest] <= self._most_work:
            return False
        given = _thinned(np.flatnonzero(self.owners == heaviest), _MOST_GIVEN)
        taken = _thinned(np.arange(len(self._work)), _MOST_TAKEN)
        partners = self.owners[taken]
        relief = self._work[given][:, None] - self._work[taken]
        peaks = np.maximum(loads[heaviest] - relief, loads[partners] + relief)
        if peaks.min() >= loads[heaviest]:
            return False

        lacking = [~reduce(or_, self._keys_of(self.owners == rank), 0) for rank in range(self._ranks)]
        to_partner = np.array([[(self._keys[row] & keys).bit_count() for keys in lacking] for row in given.tolist()])
        to_heaviest = np.array([(self._keys[row] & lacking[heaviest]).bit_count() for row in taken.tolist()])
        costs = np.where(peaks <= max(self._most_work, peaks.min()), to_partner[:, partners] + to_heaviest, np.inf)
        i, j = np.unravel_index(costs.argmin(), costs.shape)
        self.owners[given[i]], self.owners[taken[j]] = partners[j], heaviest
        return True

    def _keys_of(self, chosen: NDArray[np.bool_]) -> list[int]:
        return [self._keys[row] for row in np.flatnonzero(chosen).tolist()]


def _thinned(rows: Ints, most: int) -> Ints:
    return rows[:: -(-len(rows) // most)]
