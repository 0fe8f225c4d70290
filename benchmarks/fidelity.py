"""Train on half of a corpus, send the other half, and verify that nothing is lost or changed.

Messages go first through a real Postfix in each placement, and then to a plain SMTP receiver, which
records exact bytes. Exits with 1 if a message is missing or changed.
"""

import re
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.common import (
    Corpus,
    NbmilterFilter,
    create_argument_parser,
    print_result,
    read_index,
    read_with_crlf,
    train_filter,
)
from tests.support.deployment import PLACEMENTS, RawSmtpClient, start_deployment
from tests.support.mail import strip_spam_headers
from tests.support.receiver import Receiver


def check_postfix_delivery(
    placement: str, directory: Path, corpus: Corpus, messages: list[bytes]
) -> bool:
    with start_deployment(placement, directory) as deployment, ThreadPoolExecutor(4) as pool:
        for kind in ("ham", "spam"):
            deployment.site.run(
                "train", f"--{kind}", *(file for label, file in corpus if label == kind)
            )
        recipients = [[f"<m{number}@example.test>"] for number in range(len(messages))]
        replies = Counter(pool.map(deployment.send, messages, recipients))
        delivered = [re.search(rb"Delivered-To: m(\d+)@", m)[1] for m in deployment.pop_delivered()]
        quarantined = [
            row["recipients"][0][1:].partition("@")[0] for row in deployment.list_quarantined()
        ]
    is_complete = sorted(map(int, delivered + quarantined)) == list(range(len(messages)))
    print_result(
        placement=placement,
        replies=replies,
        delivered=len(delivered),
        quarantined=len(quarantined),
        all=is_complete,
    )
    return is_complete


def check_byte_fidelity(directory: Path, corpus: Corpus, messages: list[bytes]) -> bool:
    site = NbmilterFilter(directory)
    train_filter(site, corpus)
    receiver = Receiver(site.upstream_port)
    try:
        with RawSmtpClient(site.start().port) as client:
            for message in messages:
                client.submit(message)
    finally:
        site.stop()
        receiver.stop()
    received = Counter(strip_spam_headers(message.content) for message in receiver.messages)
    received.update(file.read_bytes() for file in site.state_dir.glob("quarantine/new/*"))
    changed_count = (Counter(messages) - received).total()
    print_result(placement="plain receiver", sent=len(messages), missing_or_changed=changed_count)
    return changed_count == 0


def main() -> None:
    corpus = read_index(create_argument_parser(__doc__).parse_args().corpus)
    samples, messages = corpus[::2], [read_with_crlf(file) for _, file in corpus[1::2]]
    with tempfile.TemporaryDirectory() as name:
        results = [check_postfix_delivery(p, Path(name, p), samples, messages) for p in PLACEMENTS]
        results.append(check_byte_fidelity(Path(name, "plain"), samples, messages))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
