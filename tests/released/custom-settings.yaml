# A value for each key whose default is null or empty, and the keys of list entries.
store: postgresql://nbmilter@127.0.0.1/nbmilter
workers: 2
mode: shadow
hostname: mx.example.org
proxy:
  placement: front
  pass_client_by: xclient
  tls_certificate: certificate.pem
  tls_key: certificate.pem
milter: {listen: "unix:/run/nbmilter/milter.sock"}
http: {base_url: "https://spam.example.org"}
thresholds: {reject: 9.5}
recipients:
  example.org: {unsure: 2.0, spam: 4.0, quarantine: 7.0, reject: null}
allow:
  - partner.example
  - {sender: shop.example, unauthenticated: true}
  - {network: 192.0.2.0/24}
deny:
  - 198.51.100.7
  - {sender: offers.example}
  - {network: 203.0.113.0/24}
trusted_verifier: mx.example.org
model: {kind: bernoulli, laplace_denominator: vocabulary, vocabulary_size: 2, word_list: words.txt}
learning: {watch_spam: [spam], watch_ham: [ham], reports_dir: reports}
quarantine: {max_age: 60d}
digest: {sender: quarantine@example.org, domains: [example.org]}
