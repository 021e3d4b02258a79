"""The manual is whole: its links lead somewhere, and it has every setting, signal and release."""

import re
import signal

import pytest

from harness.install import make
from harness.node import CHECKOUT
from harness.release import RELEASES


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def dead_links(root):
    links = [(page, *link) for page in [root / "README.md", *root.glob("docs/**/*.md")]
             for link in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())]
    assert links
    dead = []
    for page, name, anchor in links:
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            dead.append(f"{page.name}: {name}#{anchor}")
    return dead


def test_no_link_is_dead():
    assert dead_links(CHECKOUT) == []


def test_the_installed_manual_does_without_the_pages_for_developers(tmp_path):
    make("install", tmp_path)
    manual = tmp_path / "opt/x/share/doc/rdma-nbd"
    assert not (manual / "docs/dev").exists()
    assert dead_links(manual) == []


def man_sections(name):
    text = (CHECKOUT / "docs/man" / name).read_text().replace("\\-", "-")
    return dict(section.split("\n", 1) for section in text.split("\n.SH ")[1:])


@pytest.mark.parametrize("role, command, sections, only_in_files", [
    ("server", "run", ["SERVER", "COMMON"], []),
    ("server", "export", ["SERVER", "COMMON", "EXPORT"], ["source"]),
    ("client", "attach", ["DISK", "COMMON", "ATTACH"], ["target"]),
    ("client", "serve", ["DISK", "COMMON", "SERVE"], ["target"]),
])
def test_the_config_man_page_has_every_setting_and_no_other(native, role, command, sections,
                                                            only_in_files):
    page = man_sections("rdma-nbd.conf.5")
    settings = [name for section in sections for name in
                re.findall(r'^\.T[PQ]\n\.B[IR] "([-a-z]+) = ', page[f"{section} SETTINGS"], re.M)]
    usage = native.run([f"{native.binaries}/rdma-nbd-{role}", command, "--help"]).stdout
    flags = set(re.findall(r"^ {6}--([-a-z]+)", usage, re.M)) - {"config", "check", "help"}
    assert sorted(settings) == sorted([*flags, *only_in_files])


@pytest.mark.parametrize("role", ["server", "client"])
def test_the_man_page_has_every_signal_that_the_source_names(role):
    source = "".join(path.read_text() for directory in (role, "common")
                     for path in (CHECKOUT / directory).rglob("*.[ch]"))
    named = set(re.findall(r"\bSIG\w+", source)) & set(signal.Signals.__members__)
    sent_by_people = named - {"SIGBUS", "SIGSEGV", "SIGCHLD"}
    section = man_sections(f"rdma-nbd-{role}.8.in")["SIGNALS"]
    assert sent_by_people == set(re.findall(r"\bSIG[A-Z12]+", section))


def test_every_release_is_in_the_manual():
    page = (CHECKOUT / "docs/changelog.md").read_text()
    assert re.findall(r"commit ([0-9a-f]{7,})", page) == RELEASES[::-1]


def test_every_source_file_that_a_page_names_exists():
    names = {path.name for tree in ("client", "server", "common", "tests", "tools")
             for path in (CHECKOUT / tree).rglob("*.[ch]")}
    for page in (CHECKOUT / "docs/dev").glob("*.md"):
        for path in re.findall(r"`([a-z_/-]+\.[ch]|(?:client|server|common)/[a-z_/]+)`",
                               page.read_text()):
            assert (CHECKOUT / path).exists() or path in names, f"{page.name} names {path}"
