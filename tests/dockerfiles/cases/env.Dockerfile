FROM shell
ENV OLD_FORM a value with  spaces
ENV A=1 B="two words" C=three\ words D='$A single' E="$BASE double" EMPTY=
ENV A=2 BEFORE=$A
ENV DEFAULT=${MISSING:-default} ALTERNATE=${A:+set} NONE=${MISSING:+set} ESCAPED=\$A JOINED=${A}x$A
ENV PATH=/opt/bin:$PATH
COPY run.sh /opt/bin/tool
RUN tool "$B" && env | grep -E '^([A-E]|OLD_FORM|EMPTY|BEFORE|ESCAPED|PATH|HOME)=' | sort >/env
