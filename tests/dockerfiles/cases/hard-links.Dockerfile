FROM shell AS first
RUN mkdir /data && echo one >/data/a && ln /data/a /data/b && mkdir /data/sub && ln /data/a /data/sub/c
RUN ln /etc/motd /etc/motd.twin
RUN echo two >/data/x && ln /data/x /data/y && ln /data/x /data/z
RUN rm /data/x

FROM first
COPY --from=first /data /copied
COPY --from=first /data/b /alone
