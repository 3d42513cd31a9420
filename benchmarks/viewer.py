"""The viewer on a long text: seconds to write, the file's size, and seconds to open in headless Chromium.

python -m benchmarks.viewer --data=book.txt --model=runs/first
python -m benchmarks.viewer --data=book.txt --layers=12 --heads=12 --stride=128   # random weights
"""

import argparse
import shutil
import statistics
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

import attnlab
from attnlab.data.tokenizers import ByteTokenizer

PAINTED = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"


def open_seconds(file: Path, repeats: int = 5) -> list[float]:
    """The seconds from navigation until all three views are painted, each time in a fresh browser."""
    chromium = shutil.which("chromium")
    seconds = []
    with sync_playwright() as playwright:
        for _ in range(repeats):
            with playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"]) as browser:
                page = browser.new_page(viewport={"width": 1400, "height": 900}, offline=True)
                start = time.perf_counter()
                page.goto(file.resolve().as_uri())
                page.wait_for_selector("body[data-ready]")
                page.evaluate(PAINTED)
                seconds.append(time.perf_counter() - start)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="a UTF-8 text file")
    parser.add_argument("--model", help="a run folder (default: random weights)")
    parser.add_argument("--out", default="runs/viewer_benchmark.html")
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--stride", type=int, help="of a strided pattern (default: dense attention)")
    options = parser.parse_args()
    if options.model:
        model, tokenizer = attnlab.load(options.model)
    else:
        sizes = {"layers": options.layers, "heads": options.heads, "width": 8 * options.heads}
        config = attnlab.Model(vocab_size=257, attention=options.stride and attnlab.Strided(options.stride), **sizes)
        model = attnlab.build_model(config)
        tokenizer = ByteTokenizer()

    start = time.perf_counter()
    page = attnlab.view(model, tokenizer, options.data.read_text(encoding="utf-8"), tokens=options.tokens)
    file = page.save(options.out)
    print(f"Written in {time.perf_counter() - start:.0f} s: {file.stat().st_size / 1e6:.1f} MB")
    seconds = open_seconds(file)
    print(f"Opens in {statistics.median(seconds):.2f} s (median of {len(seconds)}; slowest {max(seconds):.2f} s)")


if __name__ == "__main__":
    main()
