"""String formats, as regexes for their usual spellings. Each allows only valid values, though not all of them."""

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([2468][048]|0[48]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"(([1-9]\d{{3}}|0[1-9]\d\d|00[1-9]\d|000[1-9])-{_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_HOUR_MINUTE}:[0-5]\d(\.\d{{1,9}})?([Zz]|[+-]{_HOUR_MINUTE})"
_N = r"\d{1,18}"
_HOURS = rf"T({_N}H({_N}M({_N}S)?)?|{_N}M({_N}S)?|{_N}S)"
_DURATION = rf"P(({_N}Y({_N}M({_N}D)?)?|{_N}M({_N}D)?|{_N}D)({_HOURS})?|{_HOURS}|{_N}W)"

_LABEL = r"[A-Za-z\d]([A-Za-z\d-]{0,61}[A-Za-z\d])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_WORD = r"[\w!#$%&'*+/=?^`{|}~-]+"
_EMAIL = rf"{_WORD}(\.{_WORD})*@{_LABEL}(\.{_LABEL})+"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = r"[\da-fA-F]"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"


def _groups(least: int, most: int) -> str:
    return rf"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{{max(least - 1, 0)},{most - 1}}}){'' if least else '?'}" if most else ""


_IPV6 = f"({'|'.join([_groups(8, 8), *(f'{_groups(left, left)}::{_groups(0, 7 - left)}' for left in range(8))])})"

_PLAIN = rf"([\w.~!$&'()*+,;=-]|%{_HEX}{{2}})"
_PART = rf"({_PLAIN}|[:@])"
_AUTHORITY = rf"//(({_PLAIN}|:)*@)?({_PLAIN}*|\[{_IPV6}\])(:\d{{0,5}})?(/{_PART}*)*"
_PATH = rf"{_PART}+(/{_PART}*)*"
_AFTER_PATH = rf"(\?({_PART}|[/?])*)?(#({_PART}|[/?])*)?"
_URI = rf"[A-Za-z][A-Za-z\d+.-]*:({_AUTHORITY}|/?({_PATH})?){_AFTER_PATH}"
_REFERENCE = rf"{_URI}|({_AUTHORITY}|/({_PATH})?|({_PLAIN}|@)+(/{_PART}*)*)?{_AFTER_PATH}"
_POINTER = r"(/([^/~]|~[01])*)*"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": _DURATION,
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "hostname": f"(?=.{{1,253}}$){_HOST}",
    "idn-hostname": f"(?=.{{1,253}}$)(?!.*--){_HOST}",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": rf"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": _URI,
    "iri": _URI,
    "uri-reference": _REFERENCE,
    "iri-reference": _REFERENCE,
    "uri-template": rf"([\w.~!$&()*+,;=:@/?#-]|%{_HEX}{{2}}|\{{[+#./;?&]?\w+\*?(,\w+\*?)*\}})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d{{0,8}})(#|{_POINTER})",
}
# JSON Schema defines these too, and no regex describes them. Any name that it does not define is only an annotation.
NOT_REGULAR = ("regex",)
