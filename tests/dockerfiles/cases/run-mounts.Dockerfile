# A step sees what it mounts. The image keeps none of that, and gets back what the mount had hidden.
FROM shell AS tools
RUN mkdir -p /out/bin && echo tool >/out/bin/tool && chown 7:8 /out /out/bin/tool && chmod 750 /out

FROM shell
RUN mkdir /src /scratch && echo hidden >/src/old && echo hidden >/opt/file
RUN --mount=target=/src ls /src >/listed && cp /src/a.txt /copied
RUN --mount=type=bind,source=a.txt,target=/opt/file cat /opt/file >/read
RUN --mount=type=bind,from=tools,source=/out,target=/src,ro stat -c '%n %u:%g %a' /src /src/bin/tool >/owner
RUN --mount=type=bind,target=/src,rw echo new >/src/new && cp /src/new /written
RUN --mount=type=tmpfs,target=/scratch echo temporary >/scratch/file && cp /scratch/file /temporary
