"""Shadow mode and message size limits, in every placement."""

import pytest

from tests.support.deployment import PLACEMENTS, start_deployment
from tests.support.mail import get_header_values, make_gtube, make_ham

SIZE_LIMIT = 2_000_000


def make_message_of_size(size):
    content = make_ham() + (b"x" * 998 + b"\r\n") * ((size - 1500) // 1000)
    return content + b"y" * (size - len(content) - 2) + b"\r\n"


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_shadow_mode_adds_one_header_and_records_both_verdicts(placement, tmp_path):
    with start_deployment(placement, tmp_path, mode="shadow", thresholds={"reject": 9}) as mx:
        content = b"X-Spam-Flag: YES\r\nX-Spam-Score: 17\r\n" + make_gtube()
        assert mx.send(content) == 250
        (message,) = mx.pop_delivered()
        assert message.endswith(content.replace(b"\r\n", b"\n"))
        assert get_header_values(message, "X-Spam-Score") == ["17"]
        assert get_header_values(message, "X-Nbmilter-Status")[0].startswith("Yes, score=10.0")
        assert mx.send(make_gtube("Missed by the other filter")) == 250
        assert (len(mx.pop_delivered()), mx.list_quarantined()) == (1, [])
        mx.site.stop()
        comparison = mx.site.run("compare").stdout
        assert "Missed by the other filter" in comparison
        assert "A test" not in comparison


@pytest.mark.parametrize("placement", PLACEMENTS[:3])
def test_headers_fit_on_mail_at_the_postfix_size_limit(placement, tmp_path):
    with start_deployment(
        placement, tmp_path, main_cf=f"message_size_limit = {SIZE_LIMIT}\n"
    ) as mx:
        # After the queue, Postfix's limit is on its queue file, which is a little larger.
        sizes = (
            range(SIZE_LIMIT - 2000, SIZE_LIMIT - 4000, -50)
            if placement == "after-queue"
            else [SIZE_LIMIT]
        )
        assert any(mx.send(make_message_of_size(size)) == 250 for size in sizes)
        assert len(mx.pop_delivered()) == 1
        assert mx.send(make_message_of_size(SIZE_LIMIT + 10_000)) == 552


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_nbmilter_size_limit_causes_no_bounce(placement, tmp_path):
    with start_deployment(placement, tmp_path, limits={"message_size": "1MB"}) as mx:
        code = mx.send(make_message_of_size(SIZE_LIMIT))
        expected = (250, 1) if placement == "after-queue" else (552, 0)
        assert (code, len(mx.pop_delivered())) == expected
        assert mx.send(make_ham()) == 250
