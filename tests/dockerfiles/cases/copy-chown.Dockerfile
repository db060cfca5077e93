FROM shell
RUN echo 'late:x:77:78::/:/bin/sh' >>/etc/passwd && echo 'later:x:79:' >>/etc/group
COPY --chown=55 a.txt /one-number
COPY --chown=app:7 a.txt /mixed
COPY --chown=late:later src /made/for/it/
COPY --chown=app:app conf /opt
ARG OWNER=nobody
COPY --chown=$OWNER:nogroup links /links
COPY --chown=1000660000:197609 b.txt /high
