FROM shell
RUN wget -q -O /data http://open.test/files/data.txt && \
    mkdir /unpacked && wget -q -O - http://open.test/files/remote.tar | tar -xC /unpacked
