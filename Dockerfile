FROM python:3.13-slim AS build
ARG EXTRAS=""
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY src src
RUN python -m venv /opt/tokenrig && /opt/tokenrig/bin/pip install --no-cache-dir ".${EXTRAS:+[$EXTRAS]}"

FROM python:3.13-slim
COPY --from=build /opt/tokenrig /opt/tokenrig
RUN useradd --uid 10001 --user-group --create-home tokenrig
ENV PATH=/opt/tokenrig/bin:$PATH
USER 10001:10001
WORKDIR /home/tokenrig
# With no shell in between, SIGTERM reaches tokenrig, which saves what it has measured.
ENTRYPOINT ["tokenrig"]
