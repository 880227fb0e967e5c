"""Bring CSV text to the quoting of RFC 4180, on which Arrow's reader and Python's agree."""

import re
from functools import partial

import pyarrow.compute as pc

from airflow_labelshift.data.options import ReaderOptions


def standardize(text: str, delimiter: str, options: ReaderOptions) -> str:
    """The same lines without comments or spaces around quotes, and with inner quotes doubled."""
    quote, escape = options.quote, options.escape or options.quote
    signs = [f" {quote}", f"{quote} "] if quote in text else []
    if not any(sign in text for sign in (*signs, options.comment, options.escape) if sign):
        return text
    d, q, e = map(re.escape, (delimiter, quote, escape))
    spaces = "" if delimiter == " " else " *+"
    escaped = q + q if e == q else e + "."
    # Quoted values are matched whole, so that nothing inside one is touched.
    pattern = rf"(?s)(?<![^{d}\n]){spaces}({q}(?:[^{q}{e}]++|{escaped})*+{q}?){spaces}"
    parts = re.split(pattern + (rf"|{re.escape(options.comment)}[^\n]*" if options.comment else ""), text)
    if escape != quote:
        unescape = partial(re.compile(f"(?s){e}(.)").sub, lambda found: found[1].replace(quote, 2 * quote))
        parts[1::2] = [part and unescape(part) for part in parts[1::2]]
    return "".join(filter(None, parts))


def quotes_are_closed(text: str, delimiter: str, quote: str) -> bool:
    """Whether each quoted value ends with its cell. Arrow lets an open one swallow rows without a word."""
    d, q = (rf"\x{{{ord(mark):x}}}" for mark in (delimiter, quote))
    cell = rf"(?:{q}(?:[^{q}]|{q}{q})*{q}|[^{q}{d}\n][^{d}\n]*)?"
    return quote not in text or pc.match_substring_regex(text, rf"^{cell}(?:[{d}\n]{cell})*$").as_py()
