"""The README's code runs, and the manual names only pages, files and flags that exist."""

import re
from pathlib import Path

import pytest

from tests.support.openai_server import smollm_server
from tests.support.servers import run_baton

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("code", blocks(ROOT / "README.md", "python"), ids=["client", "in process"])
def test_the_readme_s_code_names_the_capital(code, capsys):
    exec(code.replace("http://127.0.0.1:8000", smollm_server().url), {})
    assert "Paris" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("command", ["serve", "route", "run", "bench", "rollouts serve", "rollouts fill"])
def test_commands_have_the_flags_that_the_manual_gives_them(command):
    text = "\n".join(page.read_text("utf-8") for page in PAGES)
    uses = re.findall(rf"(?:^|`)baton {command} ([^`\n#]*)", text, re.M)
    flags = {flag for use in uses for flag in re.findall(r"--[a-z-]+", use)} - {"--help"}
    known = re.findall(r"--[a-z-]+", run_baton(*command.split(), "--help", env={"COLUMNS": "200"}).stdout)
    assert uses
    assert flags <= set(known)
