import pytest

from nbmilter.mail.html.extraction import condense_html, parse_html
from nbmilter.mail.links import MAX_LINKS

VISIBLE_CASES = [
    ("<P>one</P><div>two<br>three</div>", "one two three"),
    ("V<b>ia</b><!-- x -->g<font color=red>ra</font>", "Viagra"),
    ("caf&eacute;&nbsp;&amp;lt; &#x41;&zwnj;B", "café &lt; AB"),
    ("1 < 2 and 3 <4", "1 < 2 and 3 <4"),
    ("<title>no</title><STYLE>p > a {}</STYLE><script>if (a<b) no()</script>yes", "yes"),
    ("<!DOCTYPE html><?xml no?><!-- <b>no</b> -- no -->yes", "yes"),
    ("<!-->yes<!--[if !mso]><!-->, too<!--<![endif]-->", "yes, too"),
    ('<a title="<!--">yes</a>', "yes"),
    ("<styled>yes</styled><subtitle> too", "yes too"),
    ("yes<!-- never closed", "yes"),
    ("&#" + "9" * 5000 + "; yes", "\ufffd yes"),
    ('<table style="font-size:0"><td style="font-size:14px">yes</table>', "yes"),
    ('<p style="font-size:0.9em; opacity:0.5" title="not hidden here">yes', "yes"),
    ('<img style="display:none"><input type="hidden">yes', "yes"),
    ("<style>@media print {.a {display:none}}</style><p class=a>yes", "yes"),
    ("<style media=print>.a {display:none}</style><p class=a>yes", "yes"),
    ("<style>.a {display:none} @media all {.a {display:block}}</style><p class=a>yes", "yes"),
    ("<style>.a {display:none}</style><p class=a style='display:block'>yes", "yes"),
    ("<style>.b > .a {display:none}</style><p class=a>yes", "yes"),
    ('<p title="display:none" style="mso-bidi-font-size:1pt">yes', "yes"),
    ('<p style="display:none; display:block">yes', "yes"),
    ('<td style="font-size:0"><div class="text">yes</div></td>', "yes"),
    ('<div style="visibility:hidden"><p style="visibility:visible">yes</div>', "yes"),
    ('<td bgcolor=navy><font color="#FFFFFF">yes', "yes"),
    ('<p style="color:#fff; background:#fff url(dark.png)">yes', "yes"),
    ("<style>td {background:#123}</style><td><p style='color:white'>yes", "yes"),
    ('<p style="color:#fff"><a href=x>yes</a>', "yes"),
    ('<font color=white><b style="color:red">yes', "yes"),
    ('<font color=white style="color:red">yes', "yes"),
    ('<p style="color:#fff000; border-color:white; background-color:transparent">yes', "yes"),
    ('<h1 style="color:transparent; -webkit-background-clip:text">yes', "yes"),
    ('<td style="height:0; overflow:hidden">yes', "yes"),
    ('<div style="line-height:0; overflow:hidden">yes', "yes"),
    ('<div style="height:0; padding-bottom:50%; overflow:hidden">yes', "yes"),
    ('<p style="left:-9999px">yes', "yes"),
    ('<p style="font-size:0; font:12px serif">yes', "yes"),
    ("<!doctype html><style>.A {display:none}</style><p class=a>yes", "yes"),
    ("<style-x>yes", "yes"),
    ("V<o:p></o:p>ia<made-up>g</made-up>r<sup>a</sup>", "Viagra"),
]
HIDDEN_CASES = [
    '<div style="DISPLAY: none"><div>no</div>no</div>yes',
    '<span style="visibility:hidden">no</span>yes',
    '<span style="font-size:0px">no</span>yes',
    '<span style="opacity:0">no</span>yes',
    "<p hidden>no<p>yes",
    '<span style="font-size:0.0pt">no</span>yes',
    '<div style="font-size:0; display:none"><font>no</font></div>yes',
    "<table><tr><td hidden><table><td>no</table>no<td>yes</table>",
    "<style><!-- /* preview */ .a {display:none} --></style><p class=a>no</p>yes",
    "<div><span hidden>no</div>yes",
    "<style>.Preview {display:none}</style><p class=Preview>no</p>yes",
    '<body bgcolor="#FFFFFF" text=black><FONT COLOR="#FEFEFE">no</FONT>yes',
    '<span style="color: rgb(255, 255, 255)">no</span><td bgcolor=navy>yes',
    '<td bgcolor=navy><span style="color:#123456; background-color:#123456">no</span>yes',
    '<span style="color:transparent">no</span>yes',
    "<font color=white>no</font><td bgcolor=navy><font color=white>yes",
    "<b hidden>no</b>y<b hidden>no</b>es",
    "<Div Hidden>no</dIV>yes",
    '<div style="max-height:0px; overflow:hidden">no</div>yes',
    '<div style="position:absolute; left:-9999px">no</div>yes',
    '<span title="İİİİİİİİİİİİİİİİ"></span><b style="font:0/0 a">no</b>yes',
    '<style>p {color:red} .a, .b {display:none}</style><i class="c b">no</i><i class=c>yes</i>',
]


@pytest.mark.parametrize(("html", "text"), VISIBLE_CASES, ids=lambda value: value[:40])
def test_visible_text_is_extracted(html, text):
    parsed = parse_html(html, 100)

    assert (parsed.text, parsed.has_hidden_text) == (text, False)


@pytest.mark.parametrize("html", HIDDEN_CASES)
def test_hidden_text_is_detected_and_excluded(html):
    parsed = parse_html(html, 100)

    assert (parsed.text, parsed.has_hidden_text) == ("yes", True)


def test_links_have_target_and_text():
    parsed = parse_html("<a name=top></a><A HREF='http://&#97;.example'>Log <b>in</b></a> now", 100)

    assert parsed.links == [("http://a.example", "Log in")]
    assert len(parse_html("<a href=x>y" * 100, 100).links) == MAX_LINKS


@pytest.mark.parametrize(
    "html",
    [
        '<td style="font-size:0"><a href="http://a.example"><img src=x></a></td>',
        '<a data-href="http://decoy.example" href="http&colon;//a.example">',
    ],
)
def test_link_target_is_the_effective_href(html):
    assert parse_html(html, 100).links == [("http://a.example", "")]


def test_condensing_adds_no_tag_for_hidden_text():
    html = "<p hidden>no</p>yes"

    assert parse_html("".join(condense_html([html], 100)), 100) == parse_html(html, 100)


@pytest.mark.parametrize(
    "html", [html for html, _ in VISIBLE_CASES] + HIDDEN_CASES, ids=lambda html: html[:40]
)
def test_condensed_html_parses_equally_at_any_chunk_boundary(html):
    html = "<div>" * 20 + '<a href="http://a.example/">a link</a> ' + html

    for offset in (index + 1 for index, character in enumerate(html) if character == " "):
        condensed = "".join(condense_html([html[:offset], html[offset:]], 100))
        assert parse_html(condensed, 100) == parse_html(html, 100)
