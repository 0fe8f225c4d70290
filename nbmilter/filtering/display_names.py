"""Tells a display name that identifies one person from a role's name or a frequent name."""

import re
import unicodedata

_WORD = re.compile(r"[^\W\d_]+")
_ROLE_WORD = re.compile(
    "account(?:s|ing)?|admin|administrator|billing|customer|daemon|delivery|department|desk|help"
    "|helpdesk|info|mail|marketing|news|newsletter|office|reply|resources|sales|security|services?"
    "|support|system|team|via"
)
_COMMON_GIVEN_NAME = re.compile(
    "ahmed|alex|ali|amit|ana|andreas|andrew|anna|antonio|carlos|chris|daniel|david|elizabeth|james"
    "|jan|jane|jean|jennifer|jing|john|jose|juan|jun|laura|lei|li|linda|luis|maria|marie|mark"
    "|martin|mary|michael|mike|min|mohamm[ae]d|muhammad|paul|peter|rahul|richard|robert|sarah"
    "|stefan|thomas|wei|william|yan"
)
_COMMON_SURNAME = re.compile(
    "ali|anderson|brown|chen|davis|fischer|garcia|gonzalez|hernandez|huang|johnson|jones|khan|kim"
    "|kumar|lee|li|liu|lopez|martin|martinez|meyer|miller|mue?ller|nguyen|park|patel|rodriguez"
    "|rossi|santos|schmidt|schneider|sharma|silva|singh|smith|taylor|wang|williams|wilson|wu|yang"
    "|zhang"
)


def is_personal_name(name: str) -> bool:
    """Return whether `name` is a full name: not a given name alone, and not a role."""
    words = _split_words(name)
    is_full_name = sum(len(word) > 1 for word in words) > 1
    return is_full_name and not any(map(_ROLE_WORD.fullmatch, words))


def is_common_name(name: str) -> bool:
    """Return whether `name` is so frequent that an outside sender may really have it."""
    words = _split_words(name)
    return len(words) == 2 and any(
        _COMMON_GIVEN_NAME.fullmatch(given_name) and _COMMON_SURNAME.fullmatch(surname)
        for given_name, surname in (words, words[::-1])
    )


def _split_words(name: str) -> list[str]:
    letters = unicodedata.normalize("NFKD", name.casefold())
    return _WORD.findall("".join(each for each in letters if not unicodedata.combining(each)))
