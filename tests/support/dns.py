"""DNS for tests: nsd and a silent server on loopback, an in-memory resolver, and DKIM signing.

Records are `(name, type, value)` tuples. A TXT value is its text, and an MX value is a host name.
"""

import asyncio
import base64
import functools
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import dkim
import dns.exception
import dns.message
import dns.query
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519, rsa

from nbmilter.checks.resolver import FAILURE, NXDOMAIN, Answer, Deadline, DnsSession, Resolver
from tests.support.basics import find_free_port, require_program, wait_until

_NSD_CONFIG = """\
server:
    ip-address: 127.0.0.1@{port}
    username: ""
    database: ""
    pidfile: ""
    zonesdir: "{directory}"
    zonelistfile: "{directory}/zone.list"
    xfrdfile: ""
    xfrdir: "{directory}"
    logfile: "{directory}/nsd.log"
    rrl-ratelimit: 0
    rrl-whitelist-ratelimit: 0
remote-control:
    control-enable: no
zone:
    name: "."
    zonefile: root.zone
"""


class DnsServer:
    """A context manager that runs nsd at `address`. It serves the root zone and never recurses."""

    def __init__(self, records, ttl=300):
        self._zone = [f"$TTL {ttl}", f". SOA ns. admin. 1 3600 600 86400 {ttl}", ". NS ns."]
        self._zone += [_format_record(*record) for record in records]

    def __enter__(self):
        program = require_program("nsd")
        self.port = find_free_port()
        self.address = f"127.0.0.1:{self.port}"
        self._directory = tempfile.TemporaryDirectory(prefix="nsd-")
        directory = Path(self._directory.name)
        (directory / "root.zone").write_text("\n".join(self._zone) + "\n")
        (directory / "nsd.conf").write_text(_NSD_CONFIG.format(port=self.port, directory=directory))
        self._process = subprocess.Popen([program, "-d", "-c", directory / "nsd.conf"])
        self.pid = self._process.pid
        try:
            wait_until(self._is_serving, "nsd to serve the root zone")
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *exception):
        self.stop()

    def stop(self):
        self._process.terminate()
        self._process.wait()
        self._directory.cleanup()

    def _is_serving(self):
        with suppress(OSError, dns.exception.Timeout):
            query = dns.message.make_query(".", "SOA")
            response = dns.query.udp(query, "127.0.0.1", timeout=0.1, port=self.port)
            assert response.answer, Path(self._directory.name, "nsd.log").read_text()
            return True
        return False


def _format_record(name, record_type, value):
    if record_type == "TXT":
        escapes = [f"\\{byte:03}" for byte in value.encode()]
        strings = ("".join(escapes[start : start + 255]) for start in range(0, len(escapes), 255))
        value = " ".join(f'"{string}"' for string in strings)
    elif record_type in ("CNAME", "MX", "PTR"):
        value = f"10 {value}." if record_type == "MX" else f"{value}."
    return f"{name}. {record_type} {value}"


class SilentDnsServer:
    """A context manager for a UDP socket at `address` that receives queries and never answers."""

    def __enter__(self):
        self.socket = socket.socket(type=socket.SOCK_DGRAM)
        self.socket.bind(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.socket.getsockname()[1]}"
        return self

    def __exit__(self, *exception):
        self.socket.close()


class MemoryResolver(Resolver):
    """The real cache over `records`. `queries` lists the `(name, type)` of each cache miss.

    At `failing_names`, a query that finds no record fails. At `silent_names` none is answered.
    """

    def __init__(self, records=(), *, failing_names=(), silent_names=(), ttl=300, **options):
        self.queries = []
        transport = _MemoryTransport(records, failing_names, silent_names, ttl, self.queries)
        super().__init__(transport, **options)

    def create_session(self, max_queries=200):
        return DnsSession(self, Deadline(), max_queries)


class _MemoryTransport:
    def __init__(self, records, failing_names, silent_names, ttl, queries):
        self._zone = {}
        for name, record_type, value in records:
            self._zone.setdefault(name.lower(), {}).setdefault(record_type, []).append(value)
        self._failing_names = failing_names
        self._silent_names = silent_names
        self._ttl = ttl
        self._queries = queries

    def send_query(self, name, record_type, callback):
        self._queries.append((name, record_type))
        if name not in self._silent_names:
            answer = self._resolve(name, record_type)
            asyncio.get_running_loop().call_soon(callback, answer, self._ttl)

    def close(self):
        self._zone.clear()

    def _resolve(self, name, record_type):
        for _ in range(8):
            node = self._zone.get(name, {})
            if record_type not in node and name in self._failing_names:
                break
            if "CNAME" not in node:
                return Answer("ok", tuple(node.get(record_type, ()))) if node else NXDOMAIN
            name = node["CNAME"][0].lower().removesuffix(".")
        return FAILURE


class DkimSigner:
    """Signs with dkimpy. Publish `record`. Each domain and selector has its own key."""

    def __init__(self, domain, selector="mail", key_type="rsa", key_bits=2048):
        self.domain, self.selector, self.key_type = domain, selector, key_type
        self._private_key, self.public_key = _generate_key(domain, selector, key_type, key_bits)
        self.key_name = f"{selector}._domainkey.{domain}"
        self.record = (self.key_name, "TXT", f"v=DKIM1; k={key_type}; p={self.public_key}")

    def sign(self, message, canonicalization="relaxed/relaxed", **options):
        """Return `message` with a signature on top. `options` are those of `dkim.sign`."""
        options.setdefault("signature_algorithm", f"{self.key_type}-sha256".encode())
        field = dkim.sign(
            message,
            self.selector.encode(),
            self.domain.encode(),
            self._private_key,
            canonicalize=tuple(canonicalization.encode().split(b"/")),
            **options,
        )
        return field + message


@functools.cache
def _generate_key(domain, selector, key_type, key_bits):
    if key_type == "ed25519":
        key = ed25519.Ed25519PrivateKey.generate()
        private_key = base64.b64encode(key.private_bytes_raw())
        public_key = key.public_key().public_bytes_raw()
    else:
        key = rsa.generate_private_key(65537, key_bits)
        private_key = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
        public_key = key.public_key().public_bytes(
            serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
        )
    return private_key, base64.b64encode(public_key).decode()
