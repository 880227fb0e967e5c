"""Headless Chromium, and what it finds wrong with a page."""

import shutil
from contextlib import contextmanager

# Text that leaves the page or its table cell, labels of one chart that run into each other, and words that
# are broken although they are short. Only a confusion matrix may scroll by itself.
MISPLACED = """() => {
    document.querySelectorAll("details").forEach(details => details.open = true);
    const width = document.documentElement.clientWidth, faults = [];
    if (document.documentElement.scrollWidth > width) faults.push("the page scrolls sideways");
    for (const element of document.querySelectorAll("h1, p, dd, th, td, text")) {
        const box = element.getBoundingClientRect();
        const spills = element.matches("th, td") && element.scrollWidth > element.clientWidth + 1;
        const leaves = (box.left < 0 || box.right > width) && !element.closest(".matrix");
        if (leaves || spills) faults.push(element.textContent);
    }
    for (const chart of document.querySelectorAll("svg")) {
        const labels = [...chart.querySelectorAll("text")];
        labels.forEach((label, at) => labels.slice(0, at).forEach(other => {
            const a = label.getBoundingClientRect(), b = other.getBoundingClientRect();
            if (a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom)
                faults.push(`${label.textContent} meets ${other.textContent}`);
        }));
    }
    const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), range = new Range();
    while (texts.nextNode()) {
        for (const word of texts.currentNode.data.matchAll(/(?<!\\S)[\\w.%,]{2,14}(?!\\S)/g)) {
            range.setStart(texts.currentNode, word.index);
            range.setEnd(texts.currentNode, word.index + word[0].length);
            if (new Set([...range.getClientRects()].map(box => box.top)).size > 1)
                faults.push(`broken ${word}`);
        }
    }
    return faults;
}"""


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        # Without a system Chromium, Playwright uses its own. No name resolves, so only loopback is reached.
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
        )
