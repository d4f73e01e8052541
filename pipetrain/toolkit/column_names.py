"""Recognises ids and dates by a column's name, or by the text of a cell."""

import re

_PERSON = re.compile(
    "(id)?(patient|subject|subj|participant|respondent|person|individual|customer|client|user"
    "|member|account|household|speaker|author|writer|student|employee|player|donor)"
    "(id|uuid|no|nr|nbr|num|number|idx|index|code|key|name|hash)?|mrn"
)
_OTHER_ID = re.compile(r"(?i)^id[\W_]|(?:^|[\W_])[ug]?uid$")
_DATE = re.compile(
    r"(?i:(?<!candi)(?<!man)(?<!vali)date|stamp|unix|time$|(?<!per)(?:^|[\W_])(?:day|on|at|ts|dt)$)"
    r"|[a-z](?:At|On)$"
)
_MONTH = (
    "(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?"
    "|nov(ember)?|dec(ember)?)"
)
_YEAR, _MONTH_NUMBER = "(19|20)[0-9]{2}", "(0?[1-9]|1[0-2])"
_DATE_TEXT = re.compile(
    rf"(?ix) {_YEAR} [-./_年] {_MONTH_NUMBER} (月 | [-./_月] [0-3]?[0-9] 日? ([ T_].*)?)"
    rf"| {_YEAR} [-/] (0[1-9]|1[0-2]) | {_MONTH_NUMBER} [-/] {_YEAR}"
    rf"| {_YEAR} [01][0-9][0-3][0-9] [ T] [0-9:]+Z?"
    rf"| {_YEAR} [- ]? (W[0-9]{{1,2}}|Q[1-4]) | Q[1-4] [- ]? {_YEAR}"
    rf"| ((mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\ )? (([0-9]{{1,4}})(st|nd|rd|th)?[-./ ]*)? {_MONTH}"
    r"  [-./ ,']* [0-9] ([-0-9./ ,:+TZ] | st|nd|rd|th|am|pm|utc|gmt)+"
)


def loose_name(name: str) -> str:
    """A column's name without its case, spaces, _ and -, which differ from one file to the next."""
    return re.sub(r"[\s_-]", "", name.casefold())


def is_id_name(name: str) -> bool:
    """Whether a column is named like an identifier: "id", "patient_id", "userId"."""
    return re.search(r"(?i:(?:^|[\W_])id)$|[a-z](?:Id|ID)$", name) is not None


def is_person_name(name: str) -> bool:
    """Whether a column is named like a person's id: "patient", "Customer No", "userid"."""
    return _PERSON.fullmatch(re.sub(r"[\W_]", "", name.casefold())) is not None


def is_group_name(name: str) -> bool:
    """Whether `[split]` keeps together the rows that share a value of a column of this name."""
    return is_id_name(name) or is_person_name(name) or _OTHER_ID.search(name) is not None


def looks_like_date(text: str) -> bool:
    """Whether a text is a day, week, month or quarter, such as "Jan-24", parsable or not."""
    return len(text) < 60 and _DATE_TEXT.fullmatch(text) is not None


def is_date_name(name: str) -> bool:
    """Whether numbers under this name may be dates: "order_date", "timestamp", "createdAt"."""
    return _DATE.search(name) is not None
