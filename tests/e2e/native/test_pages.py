"""The manual is whole: its links lead somewhere, in the source and once installed."""

import re

from harness.install import make
from harness.node import CHECKOUT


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
