"""A regex for each `format` that is enforced. Every match is valid, though not all that is valid matches."""

_HEX = "[0-9a-fA-F]"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]{{1,6}})?(?:Z|[+-]{_MINUTE})"
_AMOUNT = "[0-9]{1,5}"
_HOURS = f"T(?:{_AMOUNT}H(?:{_AMOUNT}M(?:{_AMOUNT}S)?)?|{_AMOUNT}M(?:{_AMOUNT}S)?|{_AMOUNT}S)"
_DAYS = f"(?:{_AMOUNT}Y(?:{_AMOUNT}M(?:{_AMOUNT}D)?)?|{_AMOUNT}M(?:{_AMOUNT}D)?|{_AMOUNT}D)"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_GROUPS = ["", *(f"(?:{_GROUP}(?::{_GROUP}){{0,{more}}})?" for more in range(7))]  # up to so many
_IPV6 = "|".join([f"{_GROUP}(?::{_GROUP}){{7}}", *(f"{_GROUPS[left]}::{_GROUPS[7 - left]}" for left in range(8))])
_LABEL = "[A-Za-z0-9]+(?:-[A-Za-z0-9]+)*"
_EMAIL = rf"[A-Za-z0-9_+-]+(?:\.[A-Za-z0-9_+-]+)*@(?:{_LABEL}\.)+[A-Za-z]{{2,}}"
_HOST = rf"(?:{_LABEL}\.)*[A-Za-z][A-Za-z0-9]*(?:-[A-Za-z0-9]+)*"
_IN_SEGMENT = f"(?:[-A-Za-z0-9._~!$&()*+,;=@]|%{_HEX}{{2}})"
_QUERY = f"(?:{_IN_SEGMENT}|[:/?])*"
_AFTER_HOST = f"(?::[0-9]{{1,4}})?(?:[/?]{_QUERY})?(?:#{_QUERY})?"
_URL = f"https?://(?:{_HOST}|{_IPV4}){_AFTER_HOST}"
_PATH = f"(?:{_IN_SEGMENT}+(?:[/?]{_QUERY})?|/(?:{_IN_SEGMENT}{_QUERY})?)"
_REFERENCE = f"{_URL}|{_PATH}?(?:#{_QUERY})?"
_POINTER = "(?:/(?:[^/~]|~[01])*)*"
_BASE64 = "[A-Za-z0-9+/]"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|{_AMOUNT}W)",
    "uuid": _uuid(),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **dict.fromkeys(("email", "idn-email"), _EMAIL),
    **dict.fromkeys(("hostname", "idn-hostname"), _HOST),
    **dict.fromkeys(("uri", "iri"), _URL),
    **dict.fromkeys(("uri-reference", "iri-reference"), _REFERENCE),
    "uri-template": rf"(?:{_IN_SEGMENT}|[:/?#]|\{{[A-Za-z0-9_]+\}})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(?:0|[1-9][0-9]*)(?:#|{_POINTER})",
    "regex": r"\^?(?:(?:[-A-Za-z0-9 _.,:;/@=]|\\[dsw.]|\[\^?(?:a-z|A-Z|0-9|_)+\])[*+?]?|\|)*\$?",
    **dict.fromkeys(("byte", "base64"), f"(?:{_BASE64}{{4}})*(?:{_BASE64}[AQgw]==|{_BASE64}{{2}}[AEIMQUYcgkosw048]=)?"),
}
# With this length at most, no label is too long.
LONGEST = dict.fromkeys(("hostname", "idn-hostname"), 63)
# For a `pattern` that asks for what the usual form lacks.
WIDER = dict.fromkeys(
    ("uri", "iri", "uri-reference", "iri-reference"),
    f"[A-Za-z][-A-Za-z0-9+.]*:(?://(?:{_HOST}|{_IPV4})?{_AFTER_HOST}|(?:{_IN_SEGMENT}|/{_IN_SEGMENT}){_QUERY})",
)
