# Options: --build-arg FLAVOR=spicy
FROM onbuild
LABEL triggered=$TRIGGERED
