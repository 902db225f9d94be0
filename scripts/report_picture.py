"""Remakes docs/report.png from the README's comparison. Needs Chromium on the PATH.

usage: .venv/bin/python scripts/report_picture.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from dev import COMPARISON, ROOT
from PIL import Image

with tempfile.TemporaryDirectory() as folder:
    page, shot = Path(folder, "report.html"), Path(folder, "report.png")
    if subprocess.call([sys.executable, "-m", "stillsame", *COMPARISON, "--html", page]) != 1:
        sys.exit("error: the comparison did not give `differs`. Its messages above say why.")
    # Chromium does not start as root with its sandbox on. The page is our own, and loads nothing.
    browser = ["chromium", "--headless", "--no-sandbox", "--hide-scrollbars", f"--user-data-dir={folder}"]
    subprocess.run([*browser, "--window-size=960,790", f"--screenshot={shot}", page.as_uri()], check=True)
    Image.open(shot).convert("RGB").quantize(64).save(ROOT / "docs" / "report.png", optimize=True)
