## nbmilter's settings, each with its default. To change one, remove the # before it and
## before its section. Then run `nbmilter check`.

## The directory for the model, training samples, quarantine, journal and feedback.
#state_dir: /var/lib/nbmilter

## The postgresql:// URL of a database that several hosts share. Unset means SQLite in
## `state_dir`.
#store: null

## The number of worker processes that filter mail. Unset means one per core, up to 8.
#workers: null

## filter applies the thresholds. shadow delivers all mail unchanged, and only adds X-Nbmilter-
## Status.
#mode: filter

## The host name in nbmilter's SMTP greetings. Unset means the system's host name.
#hostname: null

## The site's own domains, with their subdomains. Unset means Postfix's mydestination,
## relay_domains, virtual_alias_domains and virtual_mailbox_domains.
#domains: null

## Client networks whose mail to other domains is outgoing, and passes unchanged. Unset means
## Postfix's mynetworks.
#internal_networks: null

## The SMTP proxy. It is enabled if this section is present, or if there is no milter section.
#proxy:
  ## The address on which the SMTP proxy listens.
#  listen: 127.0.0.1:10025
  ## The Postfix listener to which the proxy delivers filtered and released mail.
#  upstream: 127.0.0.1:10026
  ## A Unix socket in Postfix's `public` directory, which a front proxy tries before
  ## `proxy.upstream`. Unset means /var/spool/postfix/public/nbmilter-smtpd while `proxy.upstream`
  ## has its default.
#  upstream_socket: null
  ## The proxy's position relative to Postfix. Unset means before-queue, and requires a loopback
  ## address in `proxy.listen`.
#  placement: null
  ## The Postfix hosts that may connect to the proxy. A front proxy accepts every client.
#  trusted_clients: ["127.0.0.0/8", "::1/128"]
  ## How long the proxy waits for a reply from Postfix before it answers 451.
#  upstream_timeout: 90s
  ## Access tables and policy services, written as in main.cf, that `postfix-config` and `doctor`
  ## accept with a before-queue proxy although they may return DISCARD, HOLD, REDIRECT, FILTER or
  ## BCC.
#  ignore_access_lookups: []
  ## How a front proxy passes the client's address to Postfix. Unset means proxy-protocol if
  ## `proxy.upstream` is on loopback, and xclient otherwise.
#  pass_client_by: null
  ## A PEM certificate chain, which enables STARTTLS on a front proxy.
#  tls_certificate: null
  ## The PEM private key for `proxy.tls_certificate`, if that file does not contain it.
#  tls_key: null

## The milter. It is enabled if this section is present.
#milter:
  ## The address on which the milter listens: HOST:PORT or unix:/PATH.
#  listen: 127.0.0.1:8891
  ## Postfix's regular SMTP listener, to which the milter sends digests.
#  upstream: 127.0.0.1:25
  ## The Postfix listener that accepts released mail, from nbmilter only. Unset means port 925 on
  ## the host of `milter.upstream`.
#  reinjection: null
  ## The Postfix hosts that may connect to the milter over TCP.
#  trusted_clients: ["127.0.0.0/8", "::1/128"]

## The submission milter, through which a proxy sees outgoing mail. It changes no message. It is
## enabled unless this is null or there is a milter section.
#submission:
  ## The address of the submission milter: HOST:PORT or unix:/PATH.
#  listen: 127.0.0.1:8895
  ## The Postfix hosts that may connect to the submission milter over TCP.
#  trusted_clients: ["127.0.0.0/8", "::1/128"]

## The listener for Exim, spamc and other SpamAssassin clients. It is enabled if this section is
## present.
#spamd:
  ## The address for spamc and Exim: HOST:PORT or unix:/PATH.
#  listen: 127.0.0.1:783
  ## The hosts that may connect to the spamd listener over TCP.
#  trusted_clients: ["127.0.0.0/8", "::1/128"]
  ## Whether clients may train with TELL (`spamc -L`), under any user name that they give.
#  allow_tell: false
  ## The time limit for receiving a spamd request, and for sending its reply.
#  timeout: 1m

## The HTTP server for metrics, health checks and the console.
#http:
  ## The address on which /metrics, /healthz and the console are served.
#  listen: 127.0.0.1:9325
  ## The public URL of the console, behind your reverse proxy.
#  base_url: null

## The score, from 0 to 10, at which each action applies. null disables a threshold.
#thresholds:
  ## The score from which mail is labelled unsure.
#  unsure: 3.0
  ## The score from which mail gets X-Spam-Flag: YES.
#  spam: 5.0
  ## The score from which mail is quarantined.
#  quarantine: 8.0
  ## The score from which mail is rejected with 550.
#  reject: null

## A prefix for the subject of flagged mail, such as "[SPAM]". It breaks the DKIM signature, and
## training removes it. Unset means that no subject is changed.
#subject_tag: null

## Threshold overrides for a recipient domain or address: {example.org: {spam: 4.0}}.
#recipients: {}

## Senders, domains and networks whose mail is always delivered.
#allow: []

## Senders, domains and networks whose mail scores 10.0.
#deny: []

## Rules that match a header, sender, link domain, attachment name or check result, and adjust
## the score or set the action. See docs/rules.md.
#rules: []

## Sender checks: SPF, DKIM, DMARC, reverse DNS and DNS lists.
#checks:
  ## Whether to check incoming mail, which makes DNS queries.
#  enabled: true
  ## The recursive DNS server. Unset means those in /etc/resolv.conf.
#  resolver: null
  ## The longest wait for DNS after the end of a message, up to 30s.
#  timeout: 4s
  ## DNS block lists and allow lists of client addresses or link domains.
#  dnsbl: []
  ## The internal hosts that run your mailing lists, whose posts are not checked again. Never a
  ## gateway.
#  list_servers: ["127.0.0.0/8", "::1/128"]

## The authserv-id in the Authentication-Results header of a verifier that runs before nbmilter
## and removes forged copies. It is used where `checks` has no results. Unset means that no such
## header is trusted.
#trusted_verifier: null

## Whether the milter also filters mail from SASL-authenticated clients.
#filter_own_users: false

## Replies, and mail from those whom users write to.
#correspondents:
  ## Record whom each user writes to, and deliver replies and authenticated mail from those
  ## addresses to that user.
#  enabled: true
  ## How long an address stays a correspondent after the last message to it.
#  max_age: 365d
  ## How long replies to an outgoing message are recognized.
#  reply_max_age: 90d
  ## Submit a limited number of replies as ham samples.
#  learn_replies: true

## Limits on message size, recipients and connections.
#limits:
  ## The maximum message size. Larger mail gets 552, except with an after-queue proxy. Keep it
  ## above Postfix's message_size_limit.
#  message_size: 128MB
  ## The maximum number of recipients per message on a front proxy. Further recipients get 452, and
  ## the sender retries them.
#  recipients: 1000
  ## The maximum number of open connections per worker. Further connections get 421.
#  connections: 2000
  ## The maximum number of open connections from one IP address to a front proxy, per worker.
#  connections_per_client: 50
  ## The idle timeout for clients of a front proxy.
#  idle_time: 5m
  ## The number of refused commands after which a front proxy closes the connection.
#  errors: 20

## The naive Bayes classifier.
#model:
  ## The naive Bayes variant. weighted is more accurate; bernoulli is the textbook model.
#  kind: weighted
  ## The d in the Laplace smoothing (n + 1) / (m + d) of the bernoulli model.
#  laplace_denominator: 2
  ## The maximum number of features in the model. Unset means the default of `model.kind`.
#  vocabulary_size: null
  ## A UTF-8 file with one word per line, used as the model's vocabulary.
#  word_list: null

## The sources, validation and retention of training samples.
#learning:
  ## Directories, Maildirs or mboxes to learn spam from, read-only. A * matches the user name.
#  watch_spam: []
  ## Directories, Maildirs or mboxes to learn ham from, read-only. A * matches the user name.
#  watch_ham: []
  ## The directory for users' spam and ham reports from Dovecot. Unset means `state_dir` with
  ## -reports appended.
#  reports_dir: null
  ## System users that may submit Dovecot reports for any mailbox.
#  mail_users: ["vmail", "mail", "dovecot"]
  ## Validate each user's batch of training samples, and keep it waiting for approval if it would
  ## clearly reduce accuracy.
#  guard: true
  ## The maximum number of training samples per label. Above it, the oldest imports expire first.
#  max_lessons: 50000
  ## How long a training sample is kept after its submission. The newest 1,000 of each label never
  ## expire.
#  max_age: 730d

## Addresses to which users forward misclassified mail. Their mail reaches no mailbox.
#report_addresses:
  ## Addresses for reports of spam: [spam@example.org].
#  spam: []
  ## Addresses for reports of false positives: [not-spam@example.org].
#  ham: []
  ## Answer each report with a message that says what was learned.
#  reply: true

## The quarantine's size limit and retention.
#quarantine:
  ## The number of ham training samples that the model needs to quarantine or reject mail. With
  ## fewer, it only flags spam.
#  min_ham_lessons: 500
  ## The maximum size of the quarantine. When it is full, new spam is delivered flagged, and
  ## nothing is dropped.
#  max_size: 10GB
  ## How long quarantined mail is kept after a digest has listed it or a user has confirmed it as
  ## spam.
#  keep_after_seen: 30d
  ## How long quarantined mail is kept, even if no digest has listed it. If set, it replaces
  ## `quarantine.keep_after_seen`.
#  max_age: null

## The journal, which records every filtered message.
#journal:
  ## How long journal entries are kept.
#  max_age: 30d
  ## Which delivered mail is kept as a truncated copy, for `explain ID` and `train ID`. borderline
  ## is mail that scores from 3.0 to 8.0. none also deletes the existing copies. Outgoing mail is
  ## never kept.
#  copies: borderline
  ## How long copies are kept, at most as long as their entries.
#  copy_max_age: 7d
  ## The maximum compressed size of all copies. The oldest go first.
#  copy_max_size: 1GB

## Digests: messages that list each recipient's quarantined mail.
#digest:
  ## The From address of digests. They are sent only if this, `digest.domains` and `http.base_url`
  ## are set.
#  sender: null
  ## The recipient domains that get digests.
#  domains: []
  ## The times of day at which digests are sent, in the system's time zone.
#  times: ["08:00"]
  ## The maximum number of messages in one digest. The rest are listed in the next.
#  max_messages: 200
  ## How long the links in a digest are valid.
#  link_life: 30d
  ## Whether to send a daily summary of the quarantined mail of recipients who get no digest. It
  ## needs no other setting.
#  summary: true
  ## The address that gets the summary, in place of postmaster.
#  summary_recipient: null
