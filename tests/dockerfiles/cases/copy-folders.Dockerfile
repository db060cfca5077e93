# A folder's contents are merged with what is there.
FROM shell
COPY old /opt/old
COPY src/ conf/. /merged/
COPY src/pkg /home/app
COPY modes /modes
COPY modes/empty /empty
COPY . /everything
