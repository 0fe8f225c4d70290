"""The front proxy's STARTTLS certificate, which is reloaded when its files change."""

import logging
import ssl
from collections.abc import Iterator
from functools import cache
from pathlib import Path

lazy from cryptography import x509
lazy from prometheus_client.core import GaugeMetricFamily, Metric

from nbmilter.errors import InvalidInputError

log = logging.getLogger(__name__)


class Certificate:
    def __init__(self, chain: Path, key: Path | None = None) -> None:
        """Raises InvalidInputError if `chain` or `key` can't be loaded."""
        self._chain, self._key = chain, key or chain
        self._version = self._get_file_version()
        self._load_files()

    def get_context(self) -> ssl.SSLContext:
        if (version := self._get_file_version()) != self._version:
            self._version = version
            try:
                self._load_files()
            except InvalidInputError as error:
                log.error("certificate reload failed, keeping the previous one: %s", error)
        return self._context

    def get_expiry_timestamp(self) -> float:
        self.get_context()
        return x509.load_pem_x509_certificate(self._pem).not_valid_after_utc.timestamp()

    def collect(self) -> Iterator[Metric]:
        yield build_expiry_metric(self.get_expiry_timestamp())

    def _get_file_version(self) -> tuple[int, int] | None:
        # ctime, since a renewed key may become readable only with a later chmod.
        try:
            return self._chain.stat().st_ctime_ns, self._key.stat().st_ctime_ns
        except OSError:
            return None

    def _load_files(self) -> None:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(self._chain, self._key, password="")
            self._pem = self._chain.read_bytes()
        except OSError as error:
            files = " and ".join(dict.fromkeys(map(str, (self._chain, self._key))))
            raise InvalidInputError(
                f"can't use the certificate and key in {files}: {error}"
            ) from error
        self._context = context


@cache
def load_certificate(chain: Path, key: Path | None) -> Certificate:
    """Cached, so that forked children inherit it and start even while the files are invalid."""
    return Certificate(chain, key)


def build_expiry_metric(timestamp: float) -> Metric:
    return GaugeMetricFamily(
        "nbmilter_certificate_expiry_timestamp_seconds",
        "When the STARTTLS certificate expires. Only with `proxy.tls_certificate`.",
        value=timestamp,
    )
