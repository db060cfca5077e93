FROM shell AS builder
WORKDIR /build
COPY src .
RUN cat *.py >bundle && chown -R app:staff pkg && chmod 700 pkg/data

FROM shell
COPY a.txt /result

FROM builder AS tested
COPY b.txt report

FROM shell
COPY --from=builder /build/bundle /app/
COPY --from=0 build/pkg /app/pkg/
COPY --from=1 /result /app/
COPY --from=tested --chown=5:6 /build/re* /app/
