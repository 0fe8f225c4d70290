# Build it from the repository's root: docker build -f docker/Dockerfile -t nbmilter .
ARG BASE=python:3.15-slim

FROM ${BASE} AS build
WORKDIR /source
COPY pyproject.toml requirements.lock README.md LICENSE ./
COPY nbmilter nbmilter
RUN python3 -m venv /opt/nbmilter \
    && /opt/nbmilter/bin/pip install --no-cache-dir --constraint requirements.lock ".[postgresql]" \
    && /opt/nbmilter/bin/pip uninstall --yes pip

FROM ${BASE}
RUN useradd --uid 10025 --no-create-home --home-dir /var/lib/nbmilter nbmilter \
    && install -d -o nbmilter -g nbmilter -m 700 /var/lib/nbmilter
COPY --from=build /opt/nbmilter /opt/nbmilter
ENV PATH=/opt/nbmilter/bin:$PATH
USER 10025
VOLUME /var/lib/nbmilter
EXPOSE 8891 9325 10025
HEALTHCHECK --interval=30s --timeout=10s --start-period=2m CMD ["nbmilter", "health"]
ENTRYPOINT ["nbmilter"]
CMD ["serve"]
