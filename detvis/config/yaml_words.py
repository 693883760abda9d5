"""Words such as `no` and `y`. A master reads YAML 1.1, where they are booleans and not text."""

from typing import Any

_WORDS = {
    spelling: meaning
    for meaning, words in ((True, ("y", "yes", "on")), (False, ("n", "no", "off")))
    for word in words
    for spelling in (word, word.title(), word.upper())
}
_AS_KEYS = {"true": True, "false": False}


def as_boolean(value: Any) -> Any:
    """What a master makes of such a word. Any other value stays."""
    return _WORDS.get(value, value) if isinstance(value, str) else value


def may_have_lost_words(read: Any) -> bool:
    if isinstance(read, dict):
        return bool(read.keys() & _AS_KEYS) or may_have_lost_words(list(read.values()))
    return any(map(may_have_lost_words, read)) if isinstance(read, list) else isinstance(read, bool)


def with_words(read: Any, written: Any) -> Any:
    """What a master has `read`, with each boolean put back that was `written` as a word."""
    if isinstance(written, dict) and written.get("type") == "const":
        return with_words(read, written.get("val"))
    if isinstance(written, dict) and written.get("type") == "categorical":
        restored = (with_words(read, choice) for choice in written.get("vals") or ())
        return next((choice for choice in restored if choice in written["vals"]), read)
    if isinstance(read, dict) and isinstance(written, dict):
        words = {_WORDS[key]: key for key in written if key in _WORDS}
        keys = {key: words.get(_AS_KEYS[key], key) if key in _AS_KEYS else key for key in read}
        return {ours: with_words(read[key], written.get(ours)) for key, ours in keys.items()}
    if isinstance(read, list) and isinstance(written, list) and len(read) == len(written):
        return list(map(with_words, read, written))
    return written if isinstance(read, bool) and as_boolean(written) is read else read
