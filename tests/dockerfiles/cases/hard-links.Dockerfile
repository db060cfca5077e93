# No step links to a file of an earlier layer. The result of that depends on buildah's storage driver.
FROM shell AS first
RUN mkdir /data && echo one >/data/a && ln /data/a /data/b && mkdir /data/sub && ln /data/a /data/sub/c
RUN rm /data/a

FROM first
COPY --from=first /data /copied
COPY --from=first /data/b /alone
