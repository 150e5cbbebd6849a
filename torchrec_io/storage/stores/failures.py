"""What a client's exception means, and how long to go on trying."""

import random
import re
import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

PATIENCE = 600.0
"""For how many seconds a store may send nothing. The Hub limits rates over five minutes."""
BRIEF_PATIENCE = 3.0
"""The same, where a mistake in the URL is likelier than an outage."""
_FIRST_WAIT, _LONGEST_WAIT = 0.1, 20.0

# Each client has its own classes for these, and most are no OSError.
_TRANSIENT = re.compile(
    "Connect|Timeout|Payload|Incomplete|Disconnected|Streaming|Network|Transport|Proxy"
    "|RemoteProtocol|HTTPClientError"
)
_REFUSALS = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError}
_jitter = random.SystemRandom()  # Differs between forked workers, and leaves the global one alone.


class Failure(NamedTuple):
    kind: type[OSError]
    """What to raise. Only a ConnectionError is tried again."""
    status: int | None = None
    retry_after: float = 0


def classify(error: BaseException) -> Failure:
    causes = list(_causes(error))  # Clients often wrap the error that says what happened.
    if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in causes):
        return Failure(OSError)
    for cause in causes:
        status, headers = _response(cause)
        if isinstance(status, int) and status >= 400:
            is_slow_client = "RequestTimeout" in str(cause)  # S3 makes that a 400.
            if status in (408, 429) or is_slow_client or (status >= 500 and status != 501):
                return Failure(ConnectionError, status, _retry_after(headers))
            return Failure(_REFUSALS.get(status, OSError), status)
        if any(_TRANSIENT.search(kind.__name__) for kind in type(cause).__mro__):
            return Failure(ConnectionError)
    known = (kind for kind in (FileNotFoundError, PermissionError) if isinstance(error, kind))
    return Failure(next(known, OSError))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _response(error: BaseException) -> tuple[Any, Mapping[str, str]]:
    response: Any = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        metadata = response.get("ResponseMetadata", {})
        return metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders", {})
    if hasattr(response, "status_code"):  # httpx and requests
        return response.status_code, response.headers
    status = getattr(error, "status", None) or getattr(error, "code", None)
    return status, getattr(error, "headers", None) or {}


def _retry_after(headers: Mapping[str, str]) -> float:
    text = headers.get("retry-after", "").strip()
    if text.isdecimal():
        return float(text)
    with suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(text).timestamp() - time.time())
    exhausted = re.search(r"\br=0; *t=(\d+)", headers.get("ratelimit", ""))  # The Hub's way.
    return float(exhausted[1]) if exhausted else 0


class Outage:
    """Failures in a row that brought no byte."""

    def __init__(self) -> None:
        self._began, self._waited, self._wait = time.monotonic(), 0.0, _FIRST_WAIT

    @property
    def seconds(self) -> float:
        return max(self._waited, time.monotonic() - self._began)

    def next_wait(self, failure: Failure, patience: float) -> float | None:
        """Return how long to wait before the next attempt, or None to give up."""
        left = patience - self.seconds
        if left <= failure.retry_after:
            return None
        wait = min(failure.retry_after + self._wait * _jitter.uniform(0.5, 1), left + 1e-3)
        self._waited, self._wait = self._waited + wait, min(2 * self._wait, _LONGEST_WAIT)
        return wait
