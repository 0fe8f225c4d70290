# Postfix is in another container, so its settings can't be read.
domains: [example.test]
internal_networks: []
# The sender checks query Docker's resolver. DNS lists need one of your own in `checks.resolver`.
milter:
  listen: 0.0.0.0:8891
  upstream: 172.29.25.2:25
  trusted_clients: [172.29.25.2]
http:
  listen: 0.0.0.0:9325
