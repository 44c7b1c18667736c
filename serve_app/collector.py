"""Python's garbage collector, set for a process in which a pause holds up every stream."""

import gc

# New objects between searches for cycles. The tokens that are on their way at one moment pass
# Python's default of 700 several times over, and a search walks every prompt and answer that it
# meets. At that default, a busy ingress spends a seventh of its time finding nothing.
_THRESHOLD = 20_000


def settle_collector() -> None:
    """For the end of start-up: never search what exists by now, and search the rest seldom.

    A cycle may then outlive a thousand requests, so a request must leave none that holds its data.
    """
    gc.freeze()
    gc.set_threshold(_THRESHOLD)
