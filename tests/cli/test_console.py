"""`console`."""


def test_console_links_to_base_url_unless_local(site):
    site.configure(http={"base_url": "https://mail.example.org/spam"})
    assert site.run_json("console")[0]["url"].startswith("https://mail.example.org/spam/sign-in?")
    assert site.run("console", "--local").stdout.startswith(f"http://127.0.0.1:{site.http_port}/")
