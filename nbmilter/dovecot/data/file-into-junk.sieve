# nbmilter removes the X-Spam-Flag that a sender writes, so this one is its own.
require ["fileinto", "mailbox"];

if header :is "X-Spam-Flag" "YES" {
  fileinto :create "Junk";
}
