# escape=`
FROM shell
ENV WINDOWS=C:\tools\bin `
    NEXT=line
RUN printf '%s\n' "$WINDOWS" `
    $NEXT >/out
COPY a.txt `
     b.txt /files/
