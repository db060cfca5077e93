# escape=`

# The value is quoted, because buildah would drop its backslashes despite the directive, and Docker keeps them.
FROM shell
ENV WINDOWS='C:\tools\bin' `
    NEXT=line
RUN printf '%s\n' "$WINDOWS" `
    $NEXT >/out
COPY a.txt `
     b.txt /files/
