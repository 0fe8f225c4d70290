"""Queries the health endpoint of the running daemon."""

from http.client import HTTPConnection, HTTPException

from nbmilter.config.root import Settings
from nbmilter.errors import UnavailableError


def check_daemon_health(settings: Settings) -> None:
    """Raise UnavailableError unless GET /healthz returns status 200."""
    address = settings.http.local_url.removeprefix("http://")
    connection = HTTPConnection(address, timeout=8)
    try:
        connection.request("GET", "/healthz")
        response = connection.getresponse()
        if response.status != 200:
            raise UnavailableError(
                "; ".join(response.read(1000).decode(errors="replace").splitlines())
            )
    except (OSError, HTTPException) as error:
        raise UnavailableError(f"the daemon does not answer at {address}: {error}") from error
    finally:
        connection.close()
