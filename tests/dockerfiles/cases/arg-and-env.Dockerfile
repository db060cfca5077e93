# Options: --build-arg VERSION=2 --build-arg "SPACED=a b=c" --build-arg EMPTY=
FROM shell
ARG VERSION=1
ARG SPACED
ARG EMPTY=default
ENV KEPT=v$VERSION FALLBACK=${EMPTY:-fallback}
ENV VERSION=from-env
RUN echo "$VERSION $KEPT $SPACED [$EMPTY]" >/values
ARG FOLDER=/opt/v$KEPT
WORKDIR $FOLDER
COPY a.txt ${KEPT}.txt
LABEL version=$VERSION spaced="$SPACED"
