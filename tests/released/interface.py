"""Describes the public interface as sets of strings, which a later version may only extend.

The expected values in interface.json and literals.json were recorded from commit 2e44116.
"""

import ast
import gzip
import json
import re
import smtplib
import sqlite3
import struct
from contextlib import closing, contextmanager
from email import message_from_bytes
from pathlib import Path

import click
import msgspec
from prometheus_client.parser import text_string_to_metric_families

import nbmilter
from nbmilter.cli import root_command as root_command
from tests.support.basics import wait_until
from tests.support.certificates import write_certificate
from tests.support.mail import (
    RECIPIENT,
    SENDER,
    make_gtube,
    make_ham,
    make_spam,
    write_sample_messages,
)
from tests.support.receiver import Receiver
from tests.support.site import Site

DATA_DIRECTORY = Path(__file__).parent
FORMAT_DIRECTORY = DATA_DIRECTORY.parent / "formats" / "1"
PACKAGE_DIRECTORY = Path(nbmilter.__file__).parent

_AUTHSERV_ID = "mx.example.org"
_EXTERNAL_CLIENT = ("127.0.0.2", 0)
_HEADER_NAMES = (
    "Cc Content-Disposition Content-Language Importance In-Reply-To List-Id List-Unsubscribe "
    "Organization Precedence References Reply-To Sender User-Agent X-Mailer X-MimeOLE "
    "X-MSMail-Priority X-Priority"
)


def invoke_command(site, *arguments, exit_codes=(0,)):
    """Run a command in this process, and return its standard output."""
    result = site.run(*arguments, check=False)
    assert result.returncode in exit_codes, result.stderr
    return result.stdout


def invoke_json(site, *arguments, **options):
    output = invoke_command(site, *arguments, "--json", **options)
    return [json.loads(line) for line in output.splitlines()]


def execute_sql(site, statement, *parameters):
    path = site.state_dir / "store.sqlite"
    with closing(sqlite3.connect(path, timeout=30)) as connection, connection:
        return connection.execute(statement, parameters).fetchall()


def send_message(site, content):
    with smtplib.SMTP("127.0.0.1", site.port, "client.test", 60, _EXTERNAL_CLIENT) as client:
        client.sendmail(SENDER, [RECIPIENT], content)


def split_model_file(content):
    """Return the JSON description, and the bytes of the feature version."""
    (description_length,) = struct.unpack_from("<I", content, 16)
    return json.loads(content[24 : 24 + description_length]), content[12:16]


def collect_string_literals(directory=PACKAGE_DIRECTORY):
    trees = (ast.parse(path.read_bytes()) for path in directory.rglob("*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree))
    return {node.value for node in nodes if isinstance(node, ast.Constant)}


def describe_value(value, path=""):
    """Yield the path of each nested value with its type. A null yields only its path."""
    yield path or "."
    if value is not None:
        yield f"{path or '.'}: {type(value).__name__}"
    if isinstance(value, dict):
        for key, item in value.items():
            yield from describe_value(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from describe_value(item, f"{path}[]")


def describe_command(command=root_command, path="nbmilter"):
    yield path
    context = click.Context(command)
    argument_count = 0
    for parameter in command.params:
        if isinstance(parameter, click.Argument):
            argument_count += 1
            names = [f"argument {argument_count}"]
        else:
            names = parameter.opts + parameter.secondary_opts
        properties = ["flag" if getattr(parameter, "is_flag", False) else "value"]
        properties += [f"choice {choice}" for choice in getattr(parameter.type, "choices", ())]
        if parameter.multiple or parameter.nargs == -1:
            properties.append("repeatable")
        if not parameter.required:
            properties.append("optional")
        yield from (f"{path} {name}: {text}" for name in names for text in properties)
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            yield from describe_command(command.get_command(context, name), f"{path} {name}")


def describe_metrics(site):
    for family in text_string_to_metric_families(site.http_get("/metrics")):
        yield f"{family.name}: {family.type}"
        for sample in family.samples:
            labels = (
                name if name == "version" else f"{name}={value}"
                for name, value in sorted(sample.labels.items())
            )
            yield f"{sample.name}{{{','.join(labels)}}}"


def describe_backup(path):
    """Yield the tag and keys of each record, and the columns of each table."""
    with path.open("rb") as file:
        assert file.readline().startswith(b"nbmilter backup ")
        with gzip.open(file) as stream:
            stream.read(int.from_bytes(stream.read(4), "little"))  # The model.
            while frame := stream.read(int.from_bytes(stream.read(4), "little")):
                record = msgspec.msgpack.decode(frame)
                for key, value in record.items():
                    yield f"{record['type']}.{key}: {type(value).__name__}"
                yield from (f"{record['table']}.{name}" for name in record.get("columns", ()))


def _compose_message_with_every_field(number, dkim_result):
    headers = "".join(f"{name}: sample value\n" for name in _HEADER_NAMES.split())
    list_id = "List-Id: <news.shop.example>\n" if dkim_result == "pass" else ""
    headers = re.sub("(?i)list-id: .*\n", list_id, headers)
    content = f"""\
Authentication-Results: {_AUTHSERV_ID}; spf=none; dkim={dkim_result} header.d=shop.example
From: "bank.example" <offers@shop.example>
To: {RECIPIENT}
Subject: Voucher {number} {dkim_result}
Date: Thu, 01 Jan 2026 10:00:00 +0000
Message-ID: <{number}.{dkim_result}@shop.example>
{headers}MIME-Version: 1.0
Content-Transfer-Encoding: 7bit
Content-Type: multipart/mixed; boundary=part

--part
Content-Type: text/html

<p>Redeem voucher {number} today</p><p style="display:none">concealed paragraph</p>
<a href="https://shop.example/">www.bank.example</a>
--part
Content-Type: application/pdf
Content-Disposition: attachment; filename=voucher.pdf

%PDF-1.7
--part--
"""
    return content.replace("\n", "\r\n").encode()


class Scenario:
    """Uses each feature of one site, and records what it outputs in `observed`."""

    def __init__(self, directory):
        self.directory = directory
        self.observed = {}
        self.site = Site(
            directory / "site",
            trusted_verifier=_AUTHSERV_ID,
            quarantine={"min_ham_lessons": 25},
            http={"base_url": "https://spam.example.org"},
            digest={"sender": "quarantine@example.org", "domains": [RECIPIENT.split("@")[1]]},
        )

    @contextmanager
    def run(self):
        """Run every step, and keep the daemon running until the block ends."""
        self._record("commands", describe_command())
        self._train_model()
        self._inspect_model()
        self._record_front_proxy_metrics()
        self.receiver = Receiver(self.site.upstream_port)
        try:
            self.site.start()
            self._filter_mail()
            self._inspect_site()
            yield self
        finally:
            self.site.stop()
            self.receiver.stop()

    def _record(self, section, entries):
        self.observed.setdefault(section, set()).update(entries)

    def _record_json(self, command, *arguments, **options):
        rows = invoke_json(self.site, *command.split(), *arguments, **options)
        assert rows, f"{command} --json printed nothing"
        for row in rows:
            self._record(f"{command} --json", describe_value(row))
        return rows

    def _train_model(self):
        # The backup has a batch that waits for approval, for `status` to list.
        invoke_command(self.site, "restore", FORMAT_DIRECTORY / "nbmilter.backup")
        maildir = self.directory / "mail" / "sales" / "Maildir"
        self.spam_directory = write_sample_messages(maildir / ".Junk" / "cur", "spam", 50)
        self.ham_directory = write_sample_messages(maildir / ".Archive" / "cur", "ham", 60)
        for parent in (maildir, maildir / ".Junk", maildir / ".Archive"):
            for name in ("cur", "new", "tmp"):
                (parent / name).mkdir(exist_ok=True)
        for number in range(5):
            for dkim_result in ("pass", "fail"):
                content = _compose_message_with_every_field(number, dkim_result)
                (self.spam_directory / f"{dkim_result}{number}.eml").write_bytes(content)
        # Check results are learned only if both labels have them.
        for path in self.ham_directory.iterdir():
            results = f"Authentication-Results: {_AUTHSERV_ID}; spf=pass\r\n"
            path.write_bytes(results.encode() + path.read_bytes())
        self._record_json("init", "--yes", self.directory / "mail")
        correction = self.directory / "correction.eml"
        correction.write_bytes(make_spam(500))
        self._record_json("train", "--spam", correction, "--by", "tester")
        self._record_json("lessons list", "--all")
        self._record_json("lessons undo", "--by", "tester")
        self._record_json("lessons accept", "--by", "tester", "--undone")
        self._record_json("lessons forget", "--by", "tester")

    def _inspect_model(self):
        for name in ("pass0.eml", "fail0.eml"):
            self._record_json("score", self.spam_directory / name)
            (explanation,) = self._record_json("explain", self.spam_directory / name)
            self._record(
                "explain kinds", (contribution["kind"] for contribution in explanation["clues"])
            )
        self._record_json("vocabulary")
        self._record_json("vocabulary", "voucher")
        # Mislabeled messages, for `mistakes` to list.
        for number in range(600, 610):
            (self.spam_directory / f"{number}.eml").write_bytes(make_ham(number))
        self._record_json("evaluate", "--ham", self.ham_directory, "--spam", self.spam_directory)

    def _record_front_proxy_metrics(self):
        certificate = self.directory / "certificate.pem"
        write_certificate(certificate, days=30)
        proxy = {"placement": "front", "tls_certificate": str(certificate)}
        front_site = Site(self.directory / "front", proxy=proxy)
        try:
            self._record("metrics", describe_metrics(front_site.start()))
        finally:
            front_site.stop()

    def _record_headers(self, section):
        header_names = message_from_bytes(self.receiver.messages[-1].content).keys()
        own_names = (name for name in header_names if name.startswith(("X-Spam-", "X-Nbmilter-")))
        self._record("headers", (f"{section}: {name}" for name in own_names))

    def _filter_mail(self):
        site = self.site
        send_message(site, make_ham())
        self._record_headers("ham")
        send_message(site, make_gtube("Released"))
        send_message(site, make_gtube("Quarantined"))
        rows = self._record_json("quarantine list")
        self._record_json("digest")
        self._record_headers("digest")
        self._record_json("quarantine list")
        (released_id,) = (row["id"] for row in rows if row["subject"] == "Released")
        invoke_command(site, "quarantine", "release", released_id)
        site.reload(thresholds={"quarantine": None})
        send_message(site, make_gtube("Flagged"))
        self._record_headers("spam")
        site.reload(mode="shadow")
        send_message(site, b"X-Bogosity: Spam\r\n" + make_ham(10_001))
        self._record_headers("shadow")
        wait_until(lambda: invoke_json(site, "compare")[0]["disagreements"], "the journal")

    def _inspect_site(self):
        self._record_json("compare")
        self._record_json("trace")
        self._record_json("status")
        self._record_json("console")
        self._record_json("doctor", exit_codes=(0, 1))
        self._record("metrics", describe_metrics(self.site))
        invoke_command(self.site, "backup", self.directory / "backup")
        self._record("backup", describe_backup(self.directory / "backup"))
        self._record("lock files", (path.name for path in self.site.state_dir.glob("*.lock")))
        for (envelope,) in execute_sql(self.site, "SELECT envelope FROM held_messages"):
            self._record("stored envelope", describe_value(json.loads(envelope)))
