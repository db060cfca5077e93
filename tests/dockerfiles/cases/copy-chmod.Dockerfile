# The folders exist already, because Docker gives the mode to those that it creates too, and buildah does not.
FROM shell
COPY --chmod=0400 run.sh /opt/
COPY --chmod=4750 --chown=0:50 b.txt /opt/setuid
ARG MODE=750
COPY --chmod=$MODE src /usr/share
