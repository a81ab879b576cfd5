"""Every feature on inputs that nothing was tuned to, beside the fastest peer and the floor for one pass."""

from functools import partial

from .. import harness, peers

seconds = partial(harness.seconds, patience=0.7)


def floors(time, X):
    """A time as a multiple of the floor for these rows."""
    multiple = time / peers.floor(X)
    return f"{multiple:.1f}" if multiple < 10 else f"{multiple:,.0f}"


def measured(work):
    """The median seconds of `work()`, and its last result."""
    results = []
    return seconds(lambda: results.append(work())), results[-1]
