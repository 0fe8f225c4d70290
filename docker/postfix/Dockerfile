ARG BASE=debian:bookworm-slim

FROM ${BASE}
# Debian keeps only its newest version, so a pinned one would soon stop installing.
# hadolint ignore=DL3008
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends netbase postfix \
    && rm -rf /var/lib/apt/lists/* \
    && postconf -F '*/*/chroot = n' \
    && useradd --uid 5000 --no-create-home vmail \
    && install -d -o vmail -g vmail /var/vmail
COPY main.cf nbmilter.master.cf /etc/postfix/
RUN postconf -MX cleanup/unix \
    && cat /etc/postfix/nbmilter.master.cf >> /etc/postfix/master.cf
EXPOSE 25
CMD ["postfix", "start-fg"]
