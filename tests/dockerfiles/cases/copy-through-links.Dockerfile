# Symlinks in a destination are resolved inside the image.
FROM shell
RUN ln -s ../../../../opt /etc/climbs && ln -s /opt/old/deep /deep
COPY b.txt /lib
COPY conf /docs
COPY a.txt /docs/new/file
COPY notes.md /etc/climbs/
WORKDIR /deep
COPY run.sh .
