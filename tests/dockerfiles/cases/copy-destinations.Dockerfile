FROM shell
COPY a.txt /renamed
COPY a.txt /opt
COPY a.txt /new/folder/
COPY a.txt /other/folder/file
COPY b.txt /etc/motd
COPY conf /conf-without-slash
WORKDIR /work/here
COPY a.txt .
COPY b.txt ./sub/
COPY notes.md ../above.md
COPY README.md ../../../../clamped
COPY /src/main.py ./src/../a.txt from-root/
