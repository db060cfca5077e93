FROM shell
RUN mkdir /data && echo before >/data/before
VOLUME /data
ENV LOGS=/logs
RUN mkdir /logs /cache
VOLUME ["$LOGS", "/cache"]
RUN echo after >/data/after
COPY a.txt /data/
