require ["vnd.dovecot.pipe", "copy", "imapsieve", "environment", "variables", "special-use"];

if environment :matches "imap.mailbox" "*" {
  set "destination" "${1}";
}

# Deleting spam does not mean that it is ham. Mail programs create Trash folders under any name and
# without the special-use flag, so only a destination that is known to hold ham is reported.
if anyof (
  specialuse_exists "${destination}" "\\Trash",
  specialuse_exists "${destination}" "\\Junk",
  not anyof (
    specialuse_exists "${destination}" "\\Archive",
    # Add other folders that hold only ham to this list.
    string :matches "${destination}" [
      "INBOX", "Archive", "Archives", "Archive?2???", "Archives?2???",
      "INBOX?Archive", "INBOX?Archives", "INBOX?Archive?2???", "INBOX?Archives?2???"
    ]
  )
) {
  stop;
}

if environment :matches "imap.user" "*" {
  pipe :copy "nbmilter-report" ["ham", "${1}"];
}
