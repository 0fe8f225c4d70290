import re

import click
import pytest
from msgspec.structs import replace

from nbmilter import __version__
from nbmilter.cli import root_command
from nbmilter.config.listeners import MilterSettings, ProxySettings
from nbmilter.config.loader import load_settings
from nbmilter.config.root import Settings
from nbmilter.config.spamd import SpamdSettings
from scripts.references import ROOT, render_generated_files

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def test_generated_files_are_current():
    for path, text in render_generated_files().items():
        assert path.read_text() == text, f"{path.name} is stale: run `make references`"


def test_example_settings_match_defaults(tmp_path):
    example = ROOT / "config/nbmilter.yaml"
    assert load_settings(example) == Settings()
    (tmp_path / "all").write_text(re.sub(r"(?m)^#(?!#)", "", example.read_text()))
    all_listeners = replace(
        Settings(), proxy=ProxySettings(), milter=MilterSettings(), spamd=SpamdSettings()
    )
    assert load_settings(tmp_path / "all") == all_listeners


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manual_links_and_settings_examples_are_valid(page, tmp_path):
    text = page.read_text()
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for example in re.findall(r"(?s)```yaml\n(.*?)```", text):
        if "scrape_configs" not in example:
            (tmp_path / "example").write_text(example)
            load_settings(tmp_path / "example")


def iter_commands(group):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        yield from iter_commands(command) if isinstance(command, click.Group) else [command]


def test_every_command_has_an_example():
    assert [c.name for c in iter_commands(root_command) if "nbmilter " not in c.help] == []


def test_changelog_lists_current_version():
    assert f"## {__version__}" in (ROOT / "CHANGELOG.md").read_text()
