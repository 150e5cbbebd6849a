/* A record's frame: uint64 length, its masked CRC, the payload, its masked CRC. */
#define _FILE_OFFSET_BITS 64
#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "codec.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

/* Neighbouring records are read together, in pieces that are still in the CPU's cache when their
 * checksums are computed. */
enum { PIECE = 256 << 10 };

static bool crc_follows(const uint8_t *p, size_t size) {
    uint32_t crc = crc32c(p, size);
    return (uint32_t)((crc >> 15 | crc << 17) + 0xa282ead8) == load32(p + size);
}

static bool is_sound(const uint8_t *record, int64_t size, int check) {
    if (check == CHECK_NOTHING) return true;
    if (size < HEADER + FOOTER) return false;
    uint64_t length = size - HEADER - FOOTER;
    return load64(record) == length && crc_follows(record, 8) &&
           (check == CHECK_HEADERS || crc_follows(record + HEADER, length));
}

int64_t scan_records(const uint8_t *data, int64_t size, int64_t *ends, int64_t capacity) {
    int64_t count = 0, at = 0;
    while (count < capacity && size - at >= HEADER + FOOTER) {
        uint64_t length = load64(data + at);
        if (length > (uint64_t)(size - at - HEADER - FOOTER) || !crc_follows(data + at, 8)) break;
        at += HEADER + length + FOOTER;
        ends[count++] = at;
    }
    return count;
}

int64_t check_records(Records r, int check) {
    for (int64_t i = 0; i < r.count; i++)
        if (!is_sound(r.data + r.starts[i], r.ends[i] - r.starts[i], check)) return i;
    return -1;
}

static int read_fully(int fd, uint8_t *out, int64_t size, int64_t offset) {
    while (size > 0) {
        ssize_t got = pread(fd, out, size < 1 << 30 ? size : 1 << 30, offset);
        if (got < 0 && errno == EINTR) continue;
        if (got <= 0) return got < 0 ? errno : READ_CHANGED;
        out += got, offset += got, size -= got;
    }
    return READ_OK;
}

static int compare_file(int fd, File file) {
    struct stat now;
    if (fstat(fd, &now) < 0) return errno;
    int64_t mtime_ns = (uint64_t)now.st_mtim.tv_sec * 1000000000 + now.st_mtim.tv_nsec;
    bool same = (file.size == -1 || file.size == now.st_size) &&
                (file.mtime_ns == -1 || file.mtime_ns == mtime_ns);
    return same ? READ_OK : READ_CHANGED;
}

/* Reads ranges from `*at` up to `stop`, which all lie in the open file. */
static int read_file(int fd, Ranges r, int64_t stop, int check, uint8_t **out, int64_t *at) {
    while (*at < stop) {
        int64_t offset = r.offsets[*at], size = r.sizes[*at], next = *at + 1;
        while (next < stop && size < PIECE && r.offsets[next] - offset == size)
            size += r.sizes[next++];
        int status = read_fully(fd, *out, size, offset);
        if (status != READ_OK) return status;
        for (; *at < next; *out += r.sizes[(*at)++])
            if (!is_sound(*out, r.sizes[*at], check)) return READ_DAMAGED;
    }
    return READ_OK;
}

int read_ranges(const char *paths, const File *files, Ranges r, int check, uint8_t *out,
                int64_t *at) {
    for (*at = 0; *at < r.count;) {
        int64_t first = *at, stop = first;
        while (stop < r.count && r.files[stop] == r.files[first]) stop++;
        File file = files[r.files[first]];
        int fd;
        do fd = open(paths + file.path, O_RDONLY | O_CLOEXEC);
        while (fd < 0 && errno == EINTR);
        if (fd < 0) return errno;
        int status = read_file(fd, r, stop, check, &out, at);
        /* Comparing after the read also catches a change made during it. */
        int compared = compare_file(fd, file);
        close(fd);
        if (compared != READ_OK) return *at = first, compared;
        if (status != READ_OK) return status;
    }
    return READ_OK;
}
