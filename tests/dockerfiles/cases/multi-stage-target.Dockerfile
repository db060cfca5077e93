# Options: --target middle
FROM shell AS base
ENV STAGE=base
WORKDIR /stage
COPY b.txt .

FROM base AS unused
RUN exit 1

FROM base AS middle
USER app
COPY a.txt .
CMD ["middle"]

FROM middle
RUN exit 1
