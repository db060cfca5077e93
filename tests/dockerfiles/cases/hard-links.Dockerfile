FROM shell AS first
RUN mkdir /data && echo one >/data/a && ln /data/a /data/b && mkdir /data/sub && ln /data/a /data/sub/c
RUN rm /data/a && ln /etc/motd /etc/motd.twin

FROM first
COPY --from=first /data /copied
COPY --from=first /data/b /alone
