# A download has mode 0600, and is not unpacked.
FROM shell
ARG SITE=http://open.test/files
ADD ${SITE}/data.txt /downloads/renamed
ADD $SITE/remote.tar /downloads/
ADD --chown=app:app --chmod=644 $SITE/data.txt?version=2 /home/app/
ADD --checksum=sha256:30031a9831674dd684c3817399acebc88a116ce5a7a3fbc0cf34d92521a534e6 $SITE/data.txt /checked
