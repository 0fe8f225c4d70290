from contextlib import suppress
from pathlib import Path
lazy import signal
lazy import tempfile

import click

from nbmilter.cli.common import print_table
lazy from nbmilter.auth.tokens import create_sign_in_link
lazy from nbmilter.demo.sample import SAMPLE_COUNTS, generate_novel_spam, generate_test_messages
lazy from nbmilter.demo.site import DemoSite

_HEADINGS = ("Outcome", "Score", "Subject")


@click.command("demo")
@click.option("--keep", is_flag=True, help="Keep the console running, with the demo's mail.")
def run_demo(keep: bool) -> None:
    """Run the real daemon on sample mail. Needs no root, Postfix or network.

    \b
    Example:
      nbmilter demo --keep
    """
    # SIGTERM raises KeyboardInterrupt, so that the daemon is stopped and the directory removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="nbmilter-demo-") as directory:
        site = DemoSite(Path(directory))
        _print_step(f"1. Training on {SAMPLE_COUNTS['ham']} ham and {SAMPLE_COUNTS['spam']} spam")
        site.train_model()
        _print_step("2. Starting the daemon and a receiver, and sending unseen mail over SMTP")
        with site.run_daemon() as daemon:
            print_table(_HEADINGS, map(site.send_message, generate_test_messages()))
            _print_step("3. A new kind of spam arrives")
            print_table(_HEADINGS, [site.send_message(generate_novel_spam(0))])
            _print_step("4. Someone drops it into feedback/spam, and then its next copy arrives")
            site.report_spam(generate_novel_spam(0))
            print_table(_HEADINGS, [site.send_message(generate_novel_spam(1))])
            if keep:
                _print_step("The console runs until you press Ctrl-C")
                click.echo(create_sign_in_link(site.settings, site.store))
                with suppress(KeyboardInterrupt):
                    daemon.wait()
            else:
                click.echo("\nTo see this mail in the web console, run `nbmilter demo --keep`.")


def _print_step(title: str) -> None:
    click.secho(f"\n{title}", bold=True)
