FROM scratch
COPY --from=shell /bin /bin
COPY --from=shell /etc/passwd /etc/group /etc/
COPY --from=shell /lib/ping /docs /followed/
COPY --from=shell /opt /opt
COPY --chown=app:app a.txt /
ENV PATH=/bin
ENTRYPOINT ["/bin/sh"]
