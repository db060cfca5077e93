# Options: --target middle
FROM shell AS base
ENV STAGE=base
WORKDIR /stage
RUN echo base >base

FROM base AS unused
RUN exit 1

FROM base AS middle
USER app
COPY a.txt .
CMD ["middle"]

FROM middle
RUN exit 1
