"""Runs tutorials at full size, and writes their output and pictures into their pages.

python docs/tools/transcripts.py docs/tutorials/first-report.md [--files hagrid.pth] [--folder KEEP]

A `text` block that directly follows a `sh` or `python` block becomes its output. A `python` block that starts with
`# NAME.py` is saved as that file. A picture is copied from the file of its name; `report.png` needs Chromium.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

BLOCK = re.compile(r"```(?P<language>sh|python)\n(?P<code>.*?)```\n(?P<output>\n```text\n.*?```\n)?", re.S)
REPORT_SIZE = "1100,1190"


def run_block(block: re.Match[str], folder: Path) -> str:
    """The block, with its new output."""
    language, code = block["language"], block["code"]
    if name := re.match(r"# (\w+\.py)\n", code):
        (folder / name[1]).write_text(code, encoding="utf-8")
        return block[0]
    if re.search(r"\b(curl|pip|fetch)\b", code):  # what downloads is left to the reader
        return block[0]
    command = ["bash", "-e", "-c", code] if language == "sh" else [sys.executable, "-c", code]
    printed = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout
    printed = printed.replace(f"{folder}/", "").strip("\n")
    return f"```{language}\n{code}```\n" + f"\n```text\n{printed}\n```\n" * bool(block["output"])


def photograph(page: Path, picture: Path) -> None:
    flags = "--headless", "--no-sandbox", "--hide-scrollbars", f"--window-size={REPORT_SIZE}"
    subprocess.run(["chromium", *flags, f"--screenshot={picture}", page.as_uri()], check=True, capture_output=True)


def rewrite(page: Path, folder: Path) -> None:
    text = BLOCK.sub(lambda block: run_block(block, folder), page.read_text(encoding="utf-8"))
    page.write_text(text, encoding="utf-8")
    for picture in ((page.parent / link).resolve() for link in re.findall(r"!\[.*?\]\((.*?)\)", text, re.S)):
        if picture.name == "report.png":
            photograph(next(folder.rglob("report.html")), picture)
        else:
            shutil.copyfile(next(folder.rglob(picture.name)), picture)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("page", type=Path)
    parser.add_argument("--files", nargs="+", type=Path, default=[], help="what the page would download")
    parser.add_argument("--folder", type=Path, help="to work in, and keep; by default a temporary one")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (work := (options.folder or Path(scratch)).resolve()).mkdir(exist_ok=True)
        for file in options.files:
            shutil.copy(file, work)
        rewrite(options.page, work)
