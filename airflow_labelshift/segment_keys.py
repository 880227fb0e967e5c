"""The one spelling of a segment's value. A copy of this file ships inside each adjusted model."""

from __future__ import annotations

import re
from typing import Any

MISSING = "(missing)"
_WHOLE_NUMBER = re.compile(r"-?\d+(?=\.0+$)")
_FLAGS = {"true": "1", "false": "0"}


def segment_key(value: Any) -> str:
    """Return the text by which a value's segment is known, whatever type a file or a caller gave it.

    So 7, 7.0 and " 7.0" have one key. So have True, "true" and 1.0, which is how a flag with gaps is read.
    """
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
    whole = _WHOLE_NUMBER.match(text)
    return whole[0] if whole else _FLAGS.get(text.lower(), text.removesuffix(" 00:00:00")) or MISSING
