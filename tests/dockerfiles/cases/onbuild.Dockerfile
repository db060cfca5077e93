FROM shell
ONBUILD ARG FLAVOR=plain
ONBUILD WORKDIR /app
ONBUILD COPY src/*.py ./
ONBUILD RUN ls >/listing && echo $FLAVOR >/flavor
ONBUILD ENV TRIGGERED=yes
RUN touch /parent
