//! The unprivileged process that unpacks, copies and packs the files of images.
