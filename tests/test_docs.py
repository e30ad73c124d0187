import re
import subprocess
import sys

import pytest
from support import ROOT

from jaxdialog.config import FIELDS
from jaxdialog.storage.run_folder import FORMAT_VERSION
from jaxdialog.version import __version__

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_table_of_keys_has_each_key_and_says_which_may_change():
    table = (ROOT / "docs/configuration.md").read_text(encoding="utf-8").partition("## Keys")[2]
    rows = [line.split("|") for line in table.splitlines() if line.startswith("| `")]
    documented = {key: "✓" in row[-2] for row in rows for key in re.findall("`(.+?)`", row[1])}
    assert documented == {key: field.metadata["may_change"] for key, field in FIELDS.items()}


def test_the_documented_format_version_is_the_written_one():
    assert f"Format version **{FORMAT_VERSION}**" in (ROOT / "docs/run-folder.md").read_text(encoding="utf-8")


def test_the_changelog_has_this_version():
    assert f"\n## {__version__}\n" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_source_files_exist(page):
    text = page.read_text(encoding="utf-8")
    missing = [link for link in re.findall(r"\]\((?!http|#)([^)#]+)", text) if not (page.parent / link).exists()]
    sources = re.findall(r"`([a-z_]+/[a-z_/]+\.py)`", text)
    missing += [name for name in sources if not ((ROOT / name).exists() or (ROOT / "jaxdialog" / name).exists())]
    assert not missing


def test_the_demo_corpus_is_what_its_script_builds(tmp_path):
    subprocess.run([sys.executable, ROOT / "tools/demo_corpus/build.py", tmp_path], check=True)
    shipped = (ROOT / "configs/demo_corpus").glob("*.jsonl")
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {f.name: f.read_bytes() for f in shipped}
