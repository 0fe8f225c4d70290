"""Link targets, their hosts, and the features that compare them."""

import base64
from urllib.parse import quote

import pytest

from nbmilter.classifier.fields import extract_fields
from nbmilter.classifier.sender import identify_sender
from nbmilter.mail.domains import get_organizational_domain
from nbmilter.mail.links import parse_link_host, unwrap_link
from nbmilter.mail.parser import parse_message
from nbmilter.mail.truncation import rebuild_message

URL = "https://my-shop.test/a"
QUOTED = quote(URL, safe="")
SAFE_LINKS = "https://nam12.safelinks.protection.outlook.com/?url="


def parse_body(html, transform=bytes):
    return parse_message(transform(f"Content-Type: text/html; charset=utf-8\n\n{html}".encode()))


@pytest.mark.parametrize(
    "wrapped",
    [
        f"{SAFE_LINKS}{QUOTED}&data=05",
        f"https://gcc02.safelinks.protection.outlook.com/ap/b/?data={'0' * 300}&amp;url={QUOTED}",
        f"https://urldefense.proofpoint.com/v1/url?u={QUOTED}&k=1",
        "https://urldefense.proofpoint.com/v2/url?u=https-3A__my-2Dshop.test_a&d=Dw",
        f"https://urldefense.com/v3/__{URL}__;!!abc$",
        f"https://www.google.co.uk/url?sa=t&q=&url={QUOTED}",
        "https://www.google.com/amp/s/my-shop.test/a",
        f"https://l.facebook.com/l.php?u={QUOTED}&h=1",
        f"https://linkprotect.cudasvc.com/url?a={QUOTED}&c=E",
        f"https://secure-web.cisco.com/1abc/{QUOTED}",
        f"https://eu-1.protection.sophos.com?d=a.test&u={base64.b64encode(URL.encode()).decode()}",
        SAFE_LINKS + quote(f"https://www.google.com/url?q={QUOTED}", safe=""),
    ],
)
def test_redirector_is_unwrapped(wrapped):
    html = f'{"<p>" * 20}<a href="{wrapped}">my-shop.test</a>'
    for transform in (bytes, rebuild_message):
        assert parse_body(html, transform).links == [(URL, "my-shop.test")]
    assert parse_message(f"\nSee {wrapped}".encode()).links == [(URL, "")]


@pytest.mark.parametrize(
    "target",
    [
        f"https://other.test/?url={QUOTED}",
        f"https://safelinks.protection.outlook.com.other.test/?url={QUOTED}",
        f"https://www.google.com@other.test/url?q={QUOTED}",
        f"{SAFE_LINKS}nothing",
    ],
)
def test_other_link_is_not_unwrapped(target):
    assert unwrap_link(target) == target


@pytest.mark.parametrize("transform", [bytes, rebuild_message])
@pytest.mark.parametrize("tag_count", [0, 20])
def test_all_targets_are_read_and_images_are_kept_apart(transform, tag_count):
    message = parse_body(
        "<p>" * tag_count + '<img src="https://cdn.image.test/a.png"><area href="//area.test">'
        "<FORM ACTION='http://form.test'><button formaction=//button.test></button></form>"
        "<a href=//anchor.test>https://bank.test/login</a> (https://text.test), or www.bare.test.",
        transform,
    )
    names = ("area", "form", "button", "anchor", "text", "bare")
    assert identify_sender(message, None).link_domains == {f"{name}.test" for name in names}
    assert ("image host", "cdn.image.test") in extract_fields(message)


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("HTTP://user:x@B\u00dcCHER.test.:80/", "xn--bcher-kva.test"),
        ("https://%65vil\u3002test/", "evil.test"),
        ("https:evil.test", "evil.test"),
        ("http://[2001:db8::1]/", "[2001:db8::1]"),
        ("mailto:a@b.test", ""),
    ],
)
def test_link_host_is_normalized(target, expected):
    assert parse_link_host(target) == expected


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        ("a.b.公司.cn", "b.xn--55qx5d.cn"),
        ("a.b.xn--55qx5d.cn", "b.xn--55qx5d.cn"),
        ("a.xn--\u0080!.com", "xn--\u0080!.com"),
        ("192.0.2.1", "192.0.2.1"),
    ],
)
def test_organizational_domain_is_in_idna_form(host, expected):
    assert get_organizational_domain(host) == expected


@pytest.mark.parametrize(
    ("host", "text", "is_disguised"),
    [
        ("evil.github.io", "bank.github.io", True),
        ("login.bank.co.uk", "www.bank.co.uk", False),
        ("xn--bcher-kva.test", "www.Bücher.test", False),
        ("bücher.test", "xn--bcher-kva.test", False),
        ("bucher.test", "bücher.test", True),
        ("evil.test", "банк.рф", True),
        ("xn--80ab2al.xn--p1ai", "банк.рф", False),
        ("shop.test", "请访问shop.test了解", False),
        ("shop.test", "подробнее.здесь", False),
    ],
)
def test_link_text_is_compared_by_registered_domain(host, text, is_disguised):
    fields = dict(extract_fields(parse_body(f'<a href="https://{host}/">{text}</a>')))
    assert ("link text" in fields) == is_disguised
