FROM shell
RUN mkdir /data /logs /cache && echo before >/data/before
VOLUME /data
ENV LOGS=/logs
VOLUME ["$LOGS", "/cache"]
RUN echo after >/data/after
COPY a.txt /data/
