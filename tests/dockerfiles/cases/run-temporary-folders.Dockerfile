# A build keeps what a step writes to the folders that are special in a Run, and adds none of them itself.
FROM shell
RUN echo kept >/tmp/file && echo kept >/root/.profile && mkdir -p /workspace && echo kept >/workspace/file
COPY a.txt /tmp/
RUN cat /tmp/a.txt /workspace/file >/read && mv /tmp/file /opt/moved && ln /opt/moved /tmp/linked
