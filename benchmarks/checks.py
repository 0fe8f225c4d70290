"""Compare the milter's CPU time with Rspamd's, both with Bayes, SPF, DKIM and DMARC.

Both filters are trained on the even-numbered messages of the corpus, which should be modern mail.
The odd-numbered ones get a From address in one of --domains domains and a 2048-bit RSA signature.
They go through a real Postfix, and both filters query the same DNS server on loopback.
"""

import http.client
import json
import re
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks import peers
from benchmarks.common import (
    Corpus,
    create_argument_parser,
    measure_cpu_seconds,
    print_result,
    read_index,
    read_with_crlf,
)
from benchmarks.servers import CLIENT_COUNT, PEER, send_message, start_filter
from nbmilter.mail.header_block import FIELD, find_header_end
from tests.support.dns import DkimSigner, DnsServer
from tests.support.postfix import Postfix

type SignedMessage = tuple[str, bytes]  # The sender and the content.

_REPLACED_FIELDS = (b"from", b"dkim-signature")
_RSPAMD_SYMBOLS = frozenset({"R_SPF_ALLOW", "R_DKIM_ALLOW", "DMARC_POLICY_ALLOW"})


def sign_message(file: Path, signer: DkimSigner) -> SignedMessage:
    content = read_with_crlf(file)
    end = find_header_end(content).offset
    fields = [
        match[0] + b"\n"
        for match in FIELD.finditer(content, 0, end)
        if match[1].lower() not in _REPLACED_FIELDS
    ]
    sender = f"news@{signer.domain}"
    return sender, signer.sign(b"".join([f"From: {sender}\r\n".encode(), *fields, content[end:]]))


def build_records(signer: DkimSigner) -> list[tuple[str, str, str]]:
    return [
        signer.record,
        (signer.domain, "TXT", f"v=spf1 include:spf.{signer.domain} -all"),
        (f"spf.{signer.domain}", "TXT", "v=spf1 ip4:192.0.2.0/24 ip4:127.0.0.0/8 -all"),
        (f"_dmarc.{signer.domain}", "TXT", "v=DMARC1; p=reject"),
    ]


def verify_checks_pass(setup: str, postfix: Postfix, message: SignedMessage) -> None:
    """Raise RuntimeError unless the filter passes `message` by all three methods."""
    sender, content = message
    if setup == PEER:
        connection = http.client.HTTPConnection("127.0.0.1", peers.RSPAMD_HTTP_PORT, timeout=60)
        connection.request("POST", "/checkv2", content, {"IP": "127.0.0.1", "From": sender})
        found = set(json.load(connection.getresponse())["symbols"])
        expected = _RSPAMD_SYMBOLS
    else:
        send_message(content, "probe@example.test", sender)
        own_header = postfix.wait_for_mail()[0].partition(b"X-Nbmilter-Checks")[0]
        found = set(re.findall(r"(\w+)=pass", own_header.decode(errors="replace")))
        expected = frozenset({"spf", "dkim", "dmarc"})
    if not expected <= found:
        raise RuntimeError(f"{setup} reported {sorted(found)}, expected {sorted(expected)}")


def measure_cpu_microseconds(
    setup: str, samples: Corpus, messages: Sequence[SignedMessage], dns_server: str
) -> float:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        services, pids = stack.enter_context(start_filter(setup, directory, samples, dns_server))
        postfix = stack.enter_context(Postfix("message_size_limit = 50000000\n", services))
        verify_checks_pass(setup, postfix, messages[0])
        start_cpu_seconds = measure_cpu_seconds(pids)
        with ThreadPoolExecutor(CLIENT_COUNT) as pool:
            list(pool.map(lambda message: send_message(message[1], sender=message[0]), messages))
        time.sleep(1.5)  # Include the filter's deferred work.
        return (measure_cpu_seconds(pids) - start_cpu_seconds) / len(messages) * 1e6


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--plus", type=Path, nargs="+", default=[], help="more corpora to mix in")
    parser.add_argument("--messages", type=int, default=2000, help="the maximum to send")
    parser.add_argument("--domains", type=int, default=50)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    peers.enter_network_namespace()
    corpus = [row for path in (args.corpus, *args.plus) for row in read_index(path)]
    corpus = corpus[:: max(1, len(corpus) // (2 * args.messages))][: 2 * args.messages]
    signers = [DkimSigner(f"sender{index}.org") for index in range(args.domains)]
    messages = [
        sign_message(file, signers[index % len(signers)])
        for index, (_, file) in enumerate(corpus[1::2])
    ]
    with DnsServer([record for signer in signers for record in build_records(signer)]) as server:
        runs = [
            [
                measure_cpu_microseconds(setup, corpus[::2], messages, server.address)
                for setup in ("milter", PEER)
            ]
            for _ in range(args.runs)
        ]
    print_result(
        messages=len(messages),
        milter_cpu_us=median(own for own, _ in runs),
        peer_cpu_us=median(peer for _, peer in runs),
        cpu_to_peer=median(own / peer for own, peer in runs),
    )


if __name__ == "__main__":
    main()
