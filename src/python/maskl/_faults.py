"""Faults of calls that have no Attention or Plan of the user's to raise them.

A GPU finds bad lengths, pages or reads after the call has returned. The next call of `maskl.attention` or of a drop-in
may be an unrelated one, so it warns and goes on.
"""

import warnings

from maskl import _native
from maskl._error import Error

UNHELD = _native.Status(False)

_warned: list[Error] = []


def warn() -> None:
    try:
        UNHELD.poll()
    except Error as error:
        _warned[:] = [error.with_traceback(None)]
        warnings.warn(f"an earlier call of MaskL gave rows of NaN: {error}", RuntimeWarning, stacklevel=2)


def check() -> None:
    """Waits for the GPU, and raises once the latest fault of `maskl.attention`, of a drop-in or of compiled code."""
    earlier, _warned[:] = _warned[:], []
    UNHELD.check()
    if earlier:
        raise earlier[0]
