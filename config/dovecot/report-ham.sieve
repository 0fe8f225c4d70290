require ["vnd.dovecot.pipe", "copy", "imapsieve", "environment", "variables"];

# Deleting spam, or filing it as spam elsewhere, does not mean that it is ham.
# Add the names that your users' mail programs give these folders.
if environment :matches "imap.mailbox" [
  "*Trash*", "*Deleted*", "*Expunged*", "Bin", "INBOX?Bin",
  "Junk*", "Spam*", "INBOX?Junk*", "INBOX?Spam*", "*Papierkorb*", "*Gelöscht*",
  "*Corbeille*", "*supprimés*", "*Papelera*", "*eliminados*", "*Cestino*", "*eliminata*",
  "*Lixeira*", "*Excluídos*", "*Prullenbak*", "*Verwijderde*", "*Kosz", "*usunięte*", "*Koš",
  "*Papperskorg*", "*Papirkurv*", "*Roskakori*", "*Kuka", "*Çöp*", "*Корзина*", "*Удал*нные*",
  "*ゴミ箱*", "*ごみ箱*", "*削除済み*", "*已删除*", "*垃圾*", "*휴지통*", "*지운 편지함*"
] {
  stop;
}

if environment :matches "imap.user" "*" {
  pipe :copy "nbmilter-report" ["ham", "${1}"];
}
