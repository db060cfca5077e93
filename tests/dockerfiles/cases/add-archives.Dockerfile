# Archives are recognized by their content, and keep their owners, links and modes.
FROM shell
ADD archives/plain.tar /srv
ADD archives/gzip.tgz archives/bzip2.tar.bz2 /srv/two/
ADD archives/xz* archives/*.zst /srv/wild/
ADD disguised.bin /lib
ADD text.gz text.tar /srv/not-archives/
COPY archives/gzip.tgz /srv/copied/
