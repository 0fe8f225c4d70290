import difflib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import click

from nbmilter.errors import ConflictError, InvalidInputError, PermissionDeniedError
from nbmilter.util.text import sanitize_text
lazy from nbmilter.config.loader import DEFAULT_PATH
lazy from nbmilter.setup.installer import apply_setup, apply_undo
lazy from nbmilter.setup.plan import Plan, SetupPlan, plan_setup, plan_undo
lazy from nbmilter.setup.record import load_record
lazy from nbmilter.setup.service import get_program_command
lazy from nbmilter.setup.system import FileChange, read_file
lazy from nbmilter.util.files import lock_file

_LOCK_PATH = Path("/run/nbmilter-setup.lock")
_MAIL_ROOTS = ("/var/vmail", "/var/mail/vhosts", "/srv/vmail", "/home")


@click.command("setup")
@click.option("--dry-run", is_flag=True, help="Only show the plan.")
@click.option("--yes", "-y", is_flag=True, help="Ask no questions. Required without a terminal.")
@click.option("--undo", is_flag=True, help="Restore the configuration from before setup.")
@click.option(
    "--smtp-service",
    metavar="NAME",
    help="The service in master.cf that receives external mail.  [default: those on port 25]",
)
@click.option(
    "--init",
    "mail_roots",
    multiple=True,
    type=click.Path(exists=True, resolve_path=True),
    metavar="MAILROOT",
    help="Then train on these mailboxes, as `nbmilter init` does.",
)
@click.option("--digest-url", metavar="URL", help="The console's public URL, for digests' links.")
@click.option(
    "--digest-domain", "digest_domains", multiple=True, metavar="DOMAIN", help="Send it digests."
)
def set_up_host(
    dry_run: bool,
    yes: bool,
    undo: bool,
    smtp_service: str | None,
    mail_roots: tuple[str, ...],
    digest_url: str | None,
    digest_domains: tuple[str, ...],
) -> None:
    """Install the service, and connect the local Postfix and Dovecot to it.

    It shows its plan, and ends with a test message. If a step fails, it rolls back. A second run
    changes only what is outdated.

    \b
    Examples:
      sudo nbmilter setup
      sudo nbmilter setup --yes --init /var/vmail
      sudo nbmilter setup --undo
    """
    if bool(digest_url) != bool(digest_domains):
        raise click.UsageError("--digest-url and --digest-domain need each other.")
    if undo and (smtp_service or mail_roots or digest_url):
        raise click.UsageError("--undo takes only --dry-run and --yes.")
    if os.geteuid() != 0:
        raise PermissionDeniedError("setup needs root. Run it with sudo")
    os.environ.pop("NBMILTER_CONFIG", None)  # The service reads only the default path.
    with ExitStack() as stack:
        if not dry_run:
            try:
                stack.enter_context(lock_file(_LOCK_PATH, wait=False))
            except BlockingIOError:
                raise ConflictError("another `nbmilter setup` is running") from None
        if undo:
            _run_undo(dry_run=dry_run, yes=yes)
            return
        offers_extras = not (yes or dry_run) and sys.stdin.isatty() and load_record() is None
        plan = plan_setup(smtp_service, _build_digest_values(digest_url, digest_domains))
        if offers_extras and not digest_url and not plan.settings.digest.sender:
            plan = _offer_digests(plan, smtp_service)
        _print_placement(plan)
        _print_plan(plan)
        if dry_run:
            return
        if plan.files or plan.actions:
            _confirm_plan(yes)
        for finding in apply_setup(plan, lambda step: click.echo(f"{step}.")):
            click.echo(sanitize_text(f"{finding.level}: {finding.text}. {finding.fix}".strip()))
    click.echo(f"nbmilter is set up. Its settings are in {DEFAULT_PATH}.")
    _train_model(plan, mail_roots, yes=yes, should_offer=offers_extras)


def _run_undo(*, dry_run: bool, yes: bool) -> None:
    plan = plan_undo()
    _print_plan(plan)
    if not dry_run:
        _confirm_plan(yes)
        apply_undo(plan)
        click.echo("The configuration from before setup is restored.")


def _confirm_plan(yes: bool) -> None:
    if yes:
        return
    if not sys.stdin.isatty():
        raise InvalidInputError(
            "standard input is not a terminal, so nothing was changed. Confirm with --yes"
        )
    click.confirm("Apply this plan?", abort=True)


def _build_digest_values(url: str | None, domains: tuple[str, ...]) -> dict[str, str]:
    if not url:
        return {}
    values = {
        "http.base_url": url,
        "digest.sender": f"postmaster@{domains[0]}",
        "digest.domains": domains,
    }
    return {name: json.dumps(value, ensure_ascii=False) for name, value in values.items()}


def _offer_digests(plan: SetupPlan, smtp_service: str | None) -> SetupPlan:
    click.echo(
        "Digests mail users a list of their quarantined mail. Their links need a public URL, "
        f"which your web server forwards to {plan.settings.http.listen}."
    )
    if not click.confirm("Send digests?"):
        return plan
    url = click.prompt("The public URL")
    domains = tuple(click.prompt("The domains that get digests").replace(",", " ").split())
    return plan_setup(smtp_service, _build_digest_values(url, domains or ("",)))


def _train_model(
    plan: SetupPlan, mail_roots: tuple[str, ...], *, yes: bool, should_offer: bool
) -> None:
    if not mail_roots and not plan.settings.model_path.exists():
        default_root = next((root for root in _MAIL_ROOTS if Path(root).is_dir()), "/var/vmail")
        if should_offer and click.confirm("Train on existing mailboxes now?", default=True):
            mail_roots = (click.prompt("Their directory", default=default_root),)
        else:
            click.echo(f"Next: train it with `sudo nbmilter init {default_root}`.")
    if mail_roots:
        command = [*get_program_command(), "init", *(["--yes"] if yes else []), "--", *mail_roots]
        if subprocess.run(command, check=False).returncode:
            raise InvalidInputError("setup is complete, but `nbmilter init` failed. Run it again")


def _print_placement(plan: SetupPlan) -> None:
    if milter := plan.settings.milter:
        placement = f"milter on {milter.listen}"
    else:
        proxy = plan.settings.effective_proxy
        assert proxy
        placement = f"{proxy.placement or 'before-queue'} proxy on {proxy.listen}"
    click.echo(f"Placement: {placement}, for Postfix's listener {plan.smtp_service}")
    for reason in plan.placement_reasons:
        click.echo(sanitize_text(f"  Not the proxy: {reason}"))


def _print_plan(plan: Plan) -> None:
    click.echo("Plan:" if plan.files or plan.actions else "Nothing to change.")
    for change in plan.files:
        for line in _describe_change(change):
            click.echo(f"  {line}")
    for action in plan.actions:
        click.echo(f"  {action}")
    for note in plan.notes:
        click.echo(sanitize_text(f"Note: {note}"))


def _describe_change(change: FileChange) -> Iterator[str]:
    current = read_file(change.path)
    if change.content is None or current is None:
        yield f"{'Remove' if change.content is None else 'Create'} {change.path}"
        return
    yield f"Edit {change.path}"
    old_lines = current.decode(errors="replace").splitlines()
    new_lines = change.content.decode(errors="replace").splitlines()
    matcher = difflib.SequenceMatcher(None, old_lines, new_lines, autojunk=False)
    previous_heading = None
    for tag, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if tag == "equal":
            continue
        lines = [("-", line) for line in old_lines[old_start:old_end]]
        lines += [("+", line) for line in new_lines[new_start:new_end]]
        # An indented line belongs to the last service or section above it.
        heading = next((line for line in reversed(new_lines[:new_start]) if line[:1].isalnum()), "")
        if lines[0][1][:1].isspace() and heading != previous_heading:
            lines.insert(0, (" ", heading))
        previous_heading = heading
        for marker, line in lines:
            indent = "  " if line[:1].isspace() else ""
            yield f"    {marker} {indent}{sanitize_text(line.strip())}"
