state_dir: /var/lib/nbmilter
store: null
workers: null
mode: filter
hostname: null
proxy:
  listen: 127.0.0.1:10025
  upstream: 127.0.0.1:10026
  placement: null
  trusted_clients: ["127.0.0.0/8", "::1/128"]
  upstream_timeout: 90s
  pass_client_by: null
  tls_certificate: null
  tls_key: null
milter:
  listen: 127.0.0.1:8891
  upstream: 127.0.0.1:25
  trusted_clients: ["127.0.0.0/8", "::1/128"]
http:
  listen: 127.0.0.1:9325
  base_url: null
thresholds:
  unsure: 3.0
  spam: 5.0
  quarantine: 8.0
  reject: null
recipients: {}
allow: []
deny: []
trusted_verifier: null
filter_own_users: false
limits:
  message_size: 128MB
  recipients: 1000
  connections: 2000
  connections_per_client: 50
  idle_time: 5m
  errors: 20
model:
  kind: weighted
  laplace_denominator: 2
  vocabulary_size: null
  word_list: null
learning:
  watch_spam: []
  watch_ham: []
  reports_dir: null
  mail_users: ["vmail", "mail", "dovecot"]
  guard: true
  max_lessons: 50000
  max_age: 730d
quarantine:
  min_ham_lessons: 500
  max_size: 10GB
  keep_after_seen: 30d
  max_age: null
journal:
  max_age: 30d
digest:
  sender: null
  domains: []
  times: ["08:00"]
  max_messages: 200
  link_life: 30d
