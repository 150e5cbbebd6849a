"""Classifying the exceptions of store clients, and backing off before a retry."""

import random
import re
import ssl
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from ...errors import warn
from ..threads import pause

TIMEOUT = 600.0
"""Seconds without a byte before giving up. The Hub limits rates over five minutes."""
SHORT_TIMEOUT = 3.0
"""The timeout where a mistake in the URL is likelier than an outage."""
SIGN_IN_TIMEOUT = 30.0
"""The timeout for credentials that have never worked. gcsfs tries for as long."""
_FIRST_WAIT, _LONGEST_WAIT = 0.1, 20.0
_QUIET_SECONDS = 4  # An outage that is over sooner is not worth a warning.

# Names of transient errors. Each client has its own classes, and most are not OSErrors.
_TRANSIENT = (
    "Connect|Timeout|Payload|Incomplete|Disconnected|Streaming|Network|Transport|Proxy"
    "|RemoteProtocol|HTTPClientError|ResponseParser|CredentialRetrieval"
)
# What botocore and s3fs retry whatever the status, which is often 400.
_TRANSIENT_CODES = (
    r"\(\w*(Throttl|SlowDown|LimitExceeded|ThroughputExceeded|TooManyRequests|RequestTimeout"
    r"|PriorRequestNotComplete|TransactionInProgress|BadDigest|SHA256Mismatch|IDPCommunication)"
    r"\w*\) when calling|reduce your request rate"
)
_REFUSALS = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError}
# The system's generator differs between forked workers, and leaves `random`'s state alone.
_jitter = random.SystemRandom()


class Failure(NamedTuple):
    kind: type[OSError]
    """The exception to raise. Only a ConnectionError is retried, whatever its status."""
    status: int | None = None
    retry_after: float = 0


def classify(error: BaseException) -> Failure:
    causes = [error]  # Clients often wrap the error that says what happened.
    while (cause := causes[-1].__cause__) is not None:
        causes.append(cause)
    if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in causes):
        return Failure(OSError)
    if any(_is_named(cause, "HttpProcessingError") for cause in causes):
        return Failure(ConnectionError)  # A garbled response, which aiohttp reports as a 400.
    for cause in causes:
        status, headers = _response(cause)
        if isinstance(status, int) and status >= 400:
            is_coded = re.search(_TRANSIENT_CODES, str(cause))
            if status in (408, 429) or is_coded or (status >= 500 and status != 501):
                return Failure(ConnectionError, status, _retry_after(headers))
            return Failure(_REFUSALS.get(status, OSError), status)
        if _is_named(cause, _TRANSIENT):
            return Failure(ConnectionError)
    known = (kind for kind in (FileNotFoundError, PermissionError) if isinstance(error, kind))
    return Failure(next(known, OSError))


def describe(error: BaseException) -> str:
    """Return an error's text, with the store's reason if the client left that in its cause."""
    text, cause = f"{type(error).__name__}: {error}", error.__cause__
    # Only the first argument, since the others may hold a token endpoint's whole response.
    reason = cause.args[0] if cause and cause.args and not hasattr(error, "response") else None
    return f"{text} ({reason})" if isinstance(reason, str) and reason not in text else text


def _is_named(error: BaseException, pattern: str) -> bool:
    return any(re.search(pattern, kind.__name__) for kind in type(error).__mro__)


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
    """Exponential back-off for consecutive failures that brought no byte of the file `name`."""

    def __init__(self, name: str) -> None:
        self._name, self._began = name, time.monotonic()
        self._waited, self._backoff = 0.0, _FIRST_WAIT

    def wait(self, failure: Failure, timeout: float, detail: str) -> None:
        """Pause before the next attempt, or raise if that would be after `timeout` seconds."""
        seconds = max(self._waited, time.monotonic() - self._began)
        left, more = timeout - seconds, failure.retry_after
        if left <= more:
            asked = f", as it asks for {more:,.0f} more" if more else ""
            raise _REFUSALS.get(failure.status or 0, ConnectionError)(
                f"Gave up on {self._name} after {seconds:.0f} seconds{asked}: {detail}"
            )
        wait = min(more + self._backoff * _jitter.uniform(0.5, 1), left + 1e-3)
        self._waited += wait
        self._backoff = min(2 * self._backoff, _LONGEST_WAIT)
        if max(seconds, self._waited) > _QUIET_SECONDS:
            # The text is the same for every file and attempt, so that Python shows it once.
            host = "/".join(self._name.split("/")[:3])
            problem = f"answers {failure.status}" if failure.status else "cannot be reached"
            warn(f"{host} {problem}. Trying again, for up to {timeout / 60:g} minutes.")
        pause(wait)
