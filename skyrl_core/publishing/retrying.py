"""Tries an exchange with a server again. The exchange must begin by asking what the server already has."""

import logging
import time
from collections.abc import Callable

logger = logging.getLogger(__name__)

WAITS_SEC = (1, 3, 9)
_LONGEST_WAIT_SEC = 300


def with_retries[T](exchange: Callable[[], T], least_wait: Callable[[Exception], float | None]) -> T:
    """`least_wait` gives the seconds that the server asks for, or None for an error that would only come again."""
    for wait in WAITS_SEC:
        try:
            return exchange()
        except Exception as error:
            if (asked := least_wait(error)) is None or asked > _LONGEST_WAIT_SEC:
                raise
            logger.debug("Trying again", exc_info=True)
            time.sleep(max(wait, asked))
    return exchange()
