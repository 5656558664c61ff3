"""Take the README's picture of the page.

Run: python scripts/screenshot.py (needs the `test` extra and Chromium).
"""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from browser import chromium, settled, ui  # noqa: E402

PICTURE = ROOT / "docs" / "images" / "page.png"
MARGIN = 14


def main():
    with ui() as address, chromium() as browser:
        # Reduced motion holds the streams still, so the picture is the same each time.
        page = browser.new_page(viewport={"width": 1360, "height": 1400}, reduced_motion="reduce")
        page.goto(f"{address}#gap=2")  # one user on the T4 against 64 on the H100
        settled(page)
        box = page.locator(".panel:has(.chart)").first.bounding_box()
        clip = {"x": 0, "y": 0, "width": 1360, "height": box["y"] + box["height"] + MARGIN}
        page.screenshot(path=PICTURE, clip=clip)
    print(f"Wrote {PICTURE.relative_to(ROOT)}: {PICTURE.stat().st_size // 1000} kB")


if __name__ == "__main__":
    main()
