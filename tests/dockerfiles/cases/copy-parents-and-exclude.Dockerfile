FROM shell
COPY --parents src/pkg/mod.py conf/*/app.ini /parents/
COPY --parents src/./pkg/data /pivot/
COPY --exclude=*.pyc --exclude=pkg/data . /top/
COPY --exclude=**/*.pyc --exclude=**/data src /deep/
