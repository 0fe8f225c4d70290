## nbmilter's settings, each with its default. To change one, remove the # before it and
## before its section. Then run `nbmilter check`.

## Holds the model, lessons, quarantine, journal and feedback folders.
#state_dir: /var/lib/nbmilter

## A postgresql:// URL, for several machines. Unset means SQLite.
#store: null

## Processes that handle mail. Unset means one a core, up to 8.
#workers: null

## shadow changes nothing and holds nothing: it only adds X-Nbmilter-Status.
#mode: filter

## Our name in SMTP greetings. Unset means the machine's.
#hostname: null

## The site's own domains, with their subdomains. Unset means Postfix's mydestination,
## relay_domains, virtual_alias_domains and virtual_mailbox_domains.
#domains: null

## Clients whose mail to other domains is outgoing, and passes unchanged. Unset means Postfix's
## mynetworks.
#internal_networks: null

## The SMTP proxy. It opens if this section is here, or if there is no milter section.
#proxy:
  ## Where the proxy takes mail.
#  listen: 127.0.0.1:10025
  ## The Postfix listener that takes filtered and released mail.
#  upstream: 127.0.0.1:10026
  ## Front only: a Unix socket in Postfix's `public` directory, which is tried before `upstream`.
  ## Unset means /var/spool/postfix/public/nbmilter-smtpd while `upstream` has its default.
#  upstream_socket: null
  ## Where the proxy stands. Unset means before-queue, and is refused beyond loopback.
#  placement: null
  ## The Postfix machines that may connect. A front proxy takes every client.
#  trusted_clients: ["127.0.0.0/8", "::1/128"]
  ## How long to wait for Postfix before answering 451.
#  upstream_timeout: 90s
  ## Before-queue only: access tables and policy services, written as in main.cf, that `postfix-
  ## config` and `doctor` accept although they may return DISCARD, HOLD, REDIRECT, FILTER or BCC.
#  ignore_access_lookups: []
  ## Front only: how Postfix is told the address of the real client. Unset means proxy-protocol for
  ## an upstream on loopback, and xclient for any other.
#  pass_client_by: null
  ## Front only: a PEM certificate chain, which turns STARTTLS on.
#  tls_certificate: null
  ## Front only: the PEM key, if it is not in the certificate's file.
#  tls_key: null

## The milter. It opens if this section is here.
#milter:
  ## Where the milter listens: HOST:PORT or unix:/PATH.
#  listen: 127.0.0.1:8891
  ## Postfix's ordinary SMTP port, which takes digests.
#  upstream: 127.0.0.1:25
  ## The Postfix listener that takes released mail, from nbmilter only. Unset means port 925 on the
  ## host of `upstream`.
#  reinjection: null
  ## The Postfix machines that may connect over TCP.
#  trusted_clients: ["127.0.0.0/8", "::1/128"]

## Metrics, health and the console.
#http:
  ## Where /metrics, /healthz and the console are served.
#  listen: 127.0.0.1:9325
  ## Where people reach the console, through your reverse proxy.
#  base_url: null

## Scores run from 0 to 10. null turns a threshold off.
#thresholds:
  ## From this score, mail is labelled unsure.
#  unsure: 3.0
  ## From this score, mail gets X-Spam-Flag: YES.
#  spam: 5.0
  ## From this score, mail is held.
#  quarantine: 8.0
  ## From this score, mail is refused with 550.
#  reject: null

## Other thresholds for a recipient domain or address: {example.org: {spam: 4.0}}.
#recipients: {}

## Senders, domains and networks whose mail is always delivered.
#allow: []

## Senders, domains and networks whose mail scores 10.0.
#deny: []

## The name in the Authentication-Results of a verifier that runs before nbmilter and removes
## forged copies. Unset means that no such header is believed.
#trusted_verifier: null

## Milter only: also filter mail from clients that logged in.
#filter_own_users: false

## Bounds on what clients may send.
#limits:
  ## Larger mail gets 552, except after the queue. Keep it above Postfix's limit.
#  message_size: 128MB
  ## Front only: recipients of one message. More get 452, and are sent again.
#  recipients: 1000
  ## Open connections for each worker. More get 421.
#  connections: 2000
  ## Front only: open connections from one address, for each worker.
#  connections_per_client: 50
  ## Front only: how long a client may be silent.
#  idle_time: 5m
  ## Front only: refused commands before the connection is closed.
#  errors: 20

## The classifier.
#model:
  ## weighted is the accurate one, and bernoulli the textbook one.
#  kind: weighted
  ## bernoulli only: the d in (n + 1) / (m + d).
#  laplace_denominator: 2
  ## The most entries in the vocabulary. Unset means the kind's own limit.
#  vocabulary_size: null
  ## A UTF-8 file with one word a line, to use as the vocabulary.
#  word_list: null

## Where lessons come from.
#learning:
  ## Folders, Maildirs or mboxes to learn spam from, read-only. A * stands for the user.
#  watch_spam: []
  ## The same, for good mail.
#  watch_ham: []
  ## Where Dovecot leaves users' reports. Unset means state_dir with -reports added.
#  reports_dir: null
  ## System users that may report in the name of any mailbox.
#  mail_users: ["vmail", "mail", "dovecot"]
  ## Make a user's batch of lessons wait if it would make the model clearly worse.
#  guard: true
  ## The most lessons of each label. Beyond it, the oldest imports expire first.
#  max_lessons: 50000
  ## Lessons expire this long after they were taught, but for each label's newest 1,000.
#  max_age: 730d

## Held mail.
#quarantine:
  ## With fewer ham lessons, the model's spam is flagged but never held or rejected.
#  min_ham_lessons: 500
  ## When this much is held, new spam is delivered flagged. Nothing is dropped.
#  max_size: 10GB
  ## How long mail stays once a digest has listed it or someone confirmed it.
#  keep_after_seen: 30d
  ## A plain age limit, used instead. Mail then expires even if unseen.
#  max_age: null

## The record of every message.
#journal:
  ## How long journal rows are kept.
#  max_age: 30d

## Lists of held mail for recipients.
#digest:
  ## Their From address. Digests are off until this, domains and http.base_url are set.
#  sender: null
  ## Your own domains. Only recipients in these get a digest.
#  domains: []
  ## When digests go out each day, in the machine's time zone.
#  times: ["08:00"]
  ## The most messages in one digest. The rest wait for the next.
#  max_messages: 200
  ## How long the links in a digest work.
#  link_life: 30d
