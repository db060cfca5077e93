FROM shell AS first
RUN mkdir /special && cd /special && mkfifo -m 640 pipe && ln -s /nowhere dangling && chown -h 3:4 dangling && \
    cp /etc/motd setuid && chown app:staff setuid && chmod 6755 setuid && mkdir -m 1777 sticky && \
    touch /shared/inherits-the-group && mkdir /shared/and-the-bit && \
    touch /special/no-access && chmod 0 /special/no-access

FROM first
COPY --from=first /special /copied
COPY --from=first /usr/lib/ping /copied/
