import os
import signal
import smtplib
import time

from nbmilter.servers.smtp.tls import Certificate
from tests.support.basics import wait_until
from tests.support.certificates import write_certificate


def test_certificate_reload_is_retried_after_ctime_change(tmp_path):
    path = tmp_path / "mx.pem"
    old_expiry = write_certificate(path, 10)
    certificate = Certificate(path)
    path.write_text("unusable")
    modified = path.stat().st_mtime_ns
    assert certificate.get_expiry_timestamp() == old_expiry
    time.sleep(0.02)  # Exceeds the granularity of file timestamps.
    new_expiry = write_certificate(path, 90)
    os.utime(path, ns=(modified, modified))  # Changes only ctime, like chmod, which root ignores.
    assert certificate.get_expiry_timestamp() == new_expiry


def test_restarted_children_keep_certificate_while_files_are_invalid(site):
    path = site.directory / "mx.pem"
    expiry = write_certificate(path, 10)
    site.configure(proxy={"placement": "front", "tls_certificate": str(path)})
    site.start().http_get("/metrics")
    path.write_text("unusable")
    for pid in site.list_child_pids():
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: site.read_log().count("is replaced") == 2)
    with smtplib.SMTP("127.0.0.1", site.port, "client.test", timeout=20) as client:
        assert client.starttls()[0] == 220
    assert site.get_metric("nbmilter_certificate_expiry_timestamp_seconds") == expiry
