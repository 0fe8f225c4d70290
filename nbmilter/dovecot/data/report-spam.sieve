require ["vnd.dovecot.pipe", "copy", "imapsieve", "environment", "variables"];

# Some mail programs upload what they file. If nbmilter flagged it, no user has classified it.
if allof (environment :is "imap.cause" "APPEND", header :is "X-Spam-Flag" "YES") {
  stop;
}

if environment :matches "imap.user" "*" {
  pipe :copy "nbmilter-report" ["spam", "${1}"];
}
