# A source that is a symlink is followed. Symlinks inside a folder are copied as they are.
FROM shell
COPY links /links
COPY to-file /followed
COPY to-folder /folder
COPY to-folder/dev/app.ini links/up/util.py /through/
