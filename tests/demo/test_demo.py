import os
import re
import subprocess
import sys
import urllib.request

import pytest

pytestmark = pytest.mark.slow

COMMAND = [sys.executable, "-m", "nbmilter", "demo"]


def test_demo_filters_retrains_and_removes_its_directory(tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    result = subprocess.run(COMMAND, env=environment, capture_output=True, text=True, check=True)
    *unseen, before, after = re.findall(r"(?m)^(delivered|flagged|quarantined) ", result.stdout)
    assert unseen == ["delivered", "quarantined"] * 4
    assert before == "delivered"
    assert after in ("flagged", "quarantined")
    assert list(tmp_path.iterdir()) == []


def test_keep_option_leaves_console_running(tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    options = {"env": environment, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, "--keep"], **options) as demo:
        try:
            link = next(line for line in demo.stdout if line.startswith("http://127.0.0.1:"))
            browser = urllib.request.build_opener(urllib.request.HTTPCookieProcessor())
            with browser.open(link.strip(), timeout=30) as page:
                assert b"Overview" in page.read()
        finally:
            demo.terminate()
    assert (demo.returncode, list(tmp_path.iterdir())) == (0, [])
