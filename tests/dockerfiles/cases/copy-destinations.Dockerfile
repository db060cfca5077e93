FROM shell
COPY a.txt /opt
COPY a.txt /new/folder/
COPY a.txt /other/folder/file
COPY b.txt /etc/motd
WORKDIR /work/here
COPY a.txt .
COPY notes.md ../above.md
COPY /src/main.py ./src/../a.txt from-root/
