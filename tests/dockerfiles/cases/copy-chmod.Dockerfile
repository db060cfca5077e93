# The folders exist beforehand, because Docker gives a folder that it creates the mode too, and buildah does not.
FROM shell
RUN mkdir /tree /files
COPY --chmod=755 a.txt /files/
COPY --chmod=0400 run.sh /files/
COPY --chmod=4750 --chown=0:50 b.txt /files/setuid
COPY --chmod=750 src /tree
ARG MODE=604
COPY --chmod=$MODE notes.md /files/
