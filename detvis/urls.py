"""URLs without their secrets, for all that is printed or stored."""

import re
from typing import Any
from urllib.parse import quote, unquote

# Any other key of a query may be a secret.
_PLAIN_KEYS = re.compile(r"(v|version(_?id)?|rev(ision)?|ref|format|export|download|dl|raw)=", re.I)
# These differ each time that one file's URL is signed.
_SIGNATURE_KEYS = re.compile(
    r"(x-amz-.*|x-goog-.*|(awsaccesskey|googleaccess|key-pair-)id|signature|expires|policy"
    r"|sig|s[etpvrs]|spr|srt|sk\w+)=",
    re.I,
)
# A password may hold any character, so it runs to the last @. After a host's name and port, an @
# belongs to the path.
_USER = re.compile(
    r"(?<=://)(?:(?![\w-]+(?:\.[\w-]+)+:\d+/|localhost:\d+/)[^/:?]*:(?!:\w+://).*|[^/?]*)@", re.S
)
# `pathlib` and `os.path` collapse the two slashes after a URL's scheme.
_COLLAPSED_SCHEME = re.compile(r"\b(https?|s?ftps?|s3a?|gc?s|az|abfss?|hf|memory):/(?!/)", re.I)


def restore_scheme(text: str) -> str:
    """Undo the damage to a URL that was normalized as a path, so that its secrets are found."""
    return _COLLAPSED_SCHEME.sub(r"\1://", text)


def public_url(url: str) -> str:
    """Without the user, password and fragment. Of the query, only a version or format stays."""
    address, _, query = _USER.sub("", url).partition("#")[0].partition("?")
    kept = "&".join(filter(_PLAIN_KEYS.match, query.split("&")))
    return f"{address}?{kept}" if kept else address


def without_password(text: str) -> str:
    """For a message, in which a URL ends at a space."""
    return re.sub(r"://\S*[^\s.,:;'\")]", lambda url: public_url(url[0]), restore_scheme(text))


def with_public_urls(value: Any) -> Any:
    """Of a config, or any part of one."""
    if isinstance(value, dict):
        return {key: with_public_urls(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(with_public_urls, value))
    if not isinstance(value, str):
        return value
    return public_url(value) if re.match(r"\S*://", value) else without_password(value)


def without_secrets_of(url: str, text: str) -> str:
    """For a library's message about `url`, which may quote any part of it."""
    user = found[0][:-1] if (found := _USER.search(url)) else ""
    password = user.partition(":")[2]
    text = without_password(text.replace(url, public_url(url)))
    for secret in filter(None, (user, password, *re.split("[/?#@]", password))):
        for form in (secret, quote(secret), unquote(secret)):
            text = re.sub(rf"(?<!\w){re.escape(form)}(?!\w)", "***", text)
    return text


def unsigned(url: str) -> str:
    """The same for every signature of one file's URL."""
    address, _, query = url.partition("?")
    pairs = query.split("&")
    if not any(re.match(r"(x-\w+-)?sig(nature)?=", pair, re.I) for pair in pairs):
        return url
    return f"{address}?{'&'.join(pair for pair in pairs if not _SIGNATURE_KEYS.match(pair))}"
