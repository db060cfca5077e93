FROM shell
RUN mv /opt/old /opt/new
RUN mv /opt/new/deep /deep && mkdir /opt/old && echo fresh >/opt/old/fresh
RUN mv /deep /opt/old/back && echo 3 >/opt/old/back/three && \
    mv /usr/share /usr/swap && mv /opt/new /usr/share && mv /usr/swap /opt/new
COPY a.txt /opt/old/back/
