/* Prints every file below / with its metadata, checksum and extended attributes, so that a test can compare
 * two root filesystems. It is linked statically, so it runs in any image. */
#define _GNU_SOURCE
#include <ftw.h>
#include <stdio.h>
#include <string.h>
#include <sys/xattr.h>
#include <unistd.h>

/* The paths that sandboxd adds to every Run. They are left out of the listing. */
static const char ADDED[] = " /dev /proc /sys /tmp /var /workspace /etc/hostname /etc/hosts /etc/resolv.conf ";

static int show(const char *path, const struct stat *file, int kind, struct FTW *place) {
    char text[4096], value[256];
    snprintf(text, sizeof text, " %s ", path);
    if (strstr(ADDED, text)) return FTW_SKIP_SUBTREE;
    if (place->level == 0 || !strcmp(path, "/etc")) return FTW_CONTINUE;

    printf("%s %o %d:%d %ld", path, file->st_mode, file->st_uid, file->st_gid, file->st_mtime);
    if (kind == FTW_SL) printf(" -> %.*s", (int)readlink(path, text, sizeof text), text);
    if (S_ISREG(file->st_mode)) {
        FILE *content = fopen(path, "r");
        unsigned long sum = 0;
        for (int byte; (byte = getc_unlocked(content)) != EOF;) sum = sum * 31 + byte;
        fclose(content);
        printf(" links=%lu size=%ld sum=%lx", file->st_nlink, file->st_size, sum);
    }
    ssize_t length = llistxattr(path, text, sizeof text);
    for (char *name = text; name < text + length; name += strlen(name) + 1) {
        ssize_t size = lgetxattr(path, name, value, sizeof value);
        printf("\n%s %s=", path, name);
        for (ssize_t i = 0; i < size; i++) printf("%02hhx", value[i]);
    }
    puts("");
    return FTW_CONTINUE;
}

int main(void) {
    return nftw("/", show, 16, FTW_PHYS | FTW_ACTIONRETVAL) != 0;
}
