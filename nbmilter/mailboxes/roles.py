"""The role of a mail folder, from its name."""

import base64
import re
import unicodedata
from collections.abc import Sequence
from typing import Literal

# "filed" is a user-defined folder, such as Customers. "other" is one whose label is uncertain.
Role = Literal["junk", "sent", "archive", "inbox", "filed", "never", "other"]

_FOLDER_NAMES_BY_ROLE: dict[Role, str] = {
    "never": "trash, deleted, deleted items, deleted messages, bin, drafts, draft, templates, "
    "outbox, unsent messages, expunged, papierkorb, gelöschte elemente, gelöschte objekte, "
    "gelöscht, entwürfe, corbeille, éléments supprimés, brouillons, papelera, elementos "
    "eliminados, borradores, cestino, posta eliminata, bozze, lixeira, itens excluídos, "
    "rascunhos, prullenbak, verwijderde items, concepten, kosz, elementy usunięte, wersje "
    "robocze, szkice, koš, koncepty, papperskorg, papperskorgen, utkast, papirkurv, kladder, "
    "roskakori, luonnokset, kuka, piszkozatok, çöp kutusu, taslaklar, корзина, удаленные, "
    "черновики, ゴミ箱, ごみ箱, 削除済みアイテム, 下書き, 已删除, 已删除邮件, 垃圾桶, 草稿, "
    "草稿箱, 휴지통, 지운 편지함, 임시 보관함",
    "junk": "junk, spam, junk e-mail, junk email, junk-e-mail, junk mail, junkmail, bulk mail, "
    "spamverdacht, unerwünscht, courrier indésirable, indésirables, pourriel, pourriels, correo "
    "no deseado, no deseado, posta indesiderata, indesiderata, lixo eletrônico, lixo "
    "electrónico, ongewenste e-mail, ongewenst, wiadomości-śmieci, niechciane, nevyžádaná "
    "pošta, nevyžádaná, skräppost, søppelpost, uønsket post, uønsket mail, roskaposti, "
    "levélszemét, gereksiz e-posta, istenmeyen, спам, нежелательная почта, 迷惑メール, "
    "垃圾邮件, 垃圾郵件, 스팸, 스팸함, 정크 메일",
    "sent": "sent, sent items, sent mail, sent messages, sent-mail, gesendet, gesendete "
    "elemente, gesendete objekte, envoyés, éléments envoyés, messages envoyés, enviados, "
    "elementos enviados, itens enviados, enviadas, posta inviata, inviata, inviati, verzonden, "
    "verzonden items, wysłane, elementy wysłane, odeslané, odeslaná pošta, skickat, skickade, "
    "sendt, sendt post, lähetetyt, elküldött elemek, gönderilmiş öğeler, отправленные, "
    "送信済み, 送信済みアイテム, 已发送, 已发送邮件, 寄件備份, 보낸 편지함",
    "archive": "archive, archives, archiv, archivo, archivio, arquivo, archief, archiwum, arkiv, "
    "arkisto, archívum, arşiv, архив, アーカイブ, 归档, 存档, 封存, 보관",
    "inbox": "inbox, posteingang, boîte de réception, bandeja de entrada, posta in arrivo, caixa "
    "de entrada, postvak in, odebrane, входящие, 受信トレイ, 收件箱",
}
_ROLES_BY_FOLDER_NAME = {
    name.casefold(): role
    for role, names in _FOLDER_NAMES_BY_ROLE.items()
    for name in names.split(", ")
}
# Matches names that suggest spam or deleted mail without being a known name of Junk or Trash.
_UNCERTAIN_NAME = re.compile(
    r"spam|junk|phish|scam|virus|malware|infected|suspicious|unwanted|bulk|caught|blocked"
    r"|[qk]u?arant|cuarentena|карантин|спам|false.?neg|missed|^(?:sa-)?learn|^train(?:ing)?$"
    r"|trash|delet|discard|rubbish|garbage|recycle|expunge|draft|lösch|müll|werbung|supprim|elimina"
    r"|slett|poistet|borttag|radera|verwijder|usuni|smazan|odstran|izbris|obrisan|töröl|[șş]ters|silin"
    r"|удал|видал|изтрит|кош(?:ик|че)|διαγρ|κάδος|削除|删除|刪除|垃圾|迷惑|삭제|محذوف|אשפה"
    r"|^(?:notes|calendar|contacts|tasks|journal|sync issues|virtual|all mail)$"
)
_MODIFIED_UTF7 = re.compile(r"&([A-Za-z0-9+,]*)-")
_FILE_SUFFIX = re.compile(r"(?:\.(?:mbox|sbd))?(?:\.(?:gz|bz2|xz|zst|lz4))?$", re.IGNORECASE)


def get_path_role(parts: Sequence[str]) -> Role:
    """Return the role of the folder whose hierarchy levels, or path components, are `parts`."""
    names = [name for part in parts if part.lower() != "mbox" for name in _split_hierarchy(part)]
    roles = [_ROLES_BY_FOLDER_NAME.get(name, "other") for name in names]
    if roles[:1] == ["inbox"]:
        del roles[0]
    if not roles:
        return "inbox"
    if "never" in roles:
        return "never"
    if roles[-1] in ("junk", "sent"):
        return roles[-1]
    # A subfolder inherits only the archive and sent roles: Archive/2024, but not Junk/Keep.
    if "junk" in roles or any(map(_UNCERTAIN_NAME.search, names)):
        return "other"
    return roles[0] if roles[0] in ("archive", "sent") else "filed"


def get_name_role(part: str) -> Role:
    """Return the role of the well-known folder name `part`, or "other"."""
    levels = _split_hierarchy(part)
    return _ROLES_BY_FOLDER_NAME.get(levels[0], "other") if len(levels) == 1 else "other"


def decode_folder_name(file_name: str) -> str:
    name = _MODIFIED_UTF7.sub(_decode_modified_utf7, _FILE_SUFFIX.sub("", file_name))
    return unicodedata.normalize("NFC", name)


def _split_hierarchy(part: str) -> list[str]:
    return [level for level in decode_folder_name(part).casefold().split(".") if level]


def _decode_modified_utf7(match: re.Match[str]) -> str:
    """Decode IMAP's folder name encoding (RFC 3501 section 5.1.3), which Dovecot uses on disk."""
    try:
        return base64.b64decode(f"{match[1]}==", "+,").decode("utf-16-be") or "&"
    except ValueError:
        return match[0]
