/* A record's frame: uint64 length, its masked CRC, the payload, its masked CRC. */
#define _FILE_OFFSET_BITS 64
#include <errno.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "codec.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

/* Neighbouring records are read together, in pieces that are still in the CPU's cache when they
 * are checked and parsed. */
enum { PIECE = 256 << 10, MAX_OPEN = 256 };

/* A file that is open, for the length of one call. `range` is one that lies in it. */
typedef struct { int fd; int64_t range; } Handle;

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

static bool accept(const uint8_t *record, int64_t size, int check, Parser *parser) {
    return is_sound(record, size, check) && (!parser || parse_record(parser, record, size));
}

int64_t check_records(Records r, int check, Parser *parser) {
    for (int64_t i = 0; i < r.count; i++)
        if (!accept(r.data + r.starts[i], r.ends[i] - r.starts[i], check, parser)) return i;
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

/* Comparing a file as it is closed also catches a change made while it was read. */
static int close_file(Ranges r, Handle *handle) {
    File file = r.table[r.files[handle->range]];
    struct stat now;
    int status = fstat(handle->fd, &now) < 0 ? errno : READ_OK;
    close(handle->fd);
    handle->fd = -1;
    if (status != READ_OK) return status;
    int64_t mtime_ns = (uint64_t)now.st_mtim.tv_sec * 1000000000 + now.st_mtim.tv_nsec;
    bool same = (file.size == -1 || file.size == now.st_size) &&
                (file.mtime_ns == -1 || file.mtime_ns == mtime_ns);
    return same ? READ_OK : READ_CHANGED;
}

/* Has `handle` hold the file of range `*at`. */
static int open_file(Ranges r, Handle *handle, int64_t *at) {
    if (handle->fd >= 0) {
        if (r.files[handle->range] == r.files[*at]) return READ_OK;
        int status = close_file(r, handle);
        if (status != READ_OK) return *at = handle->range, status;
    }
    handle->range = *at;
    do handle->fd = open(r.paths + r.table[r.files[*at]].path, O_RDONLY | O_CLOEXEC);
    while (handle->fd < 0 && errno == EINTR);
    return handle->fd < 0 ? errno : READ_OK;
}

/* Several threads may be reading, and the rest of the program needs descriptors too. */
static int handles_allowed(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) < 0 || limit.rlim_cur < 64) return 1;
    return limit.rlim_cur / 64 < MAX_OPEN ? limit.rlim_cur / 64 : MAX_OPEN;
}

int read_ranges(Ranges r, int check, Parser *parser, uint8_t *out, int64_t room, int64_t *at) {
    Handle handles[MAX_OPEN];
    int count = r.count > 1 ? handles_allowed() : 1, status = READ_OK;
    for (int i = 0; i < count; i++) handles[i].fd = -1;

    for (*at = 0; status == READ_OK && *at < r.count;) {
        int64_t file = r.files[*at], offset = r.offsets[*at], size = r.sizes[*at], next = *at + 1;
        while (next < r.count && r.files[next] == file && r.offsets[next] - offset == size &&
               r.sizes[next] <= (room < PIECE ? room : PIECE) - size)
            size += r.sizes[next++];
        Handle *handle = &handles[file % count];
        status = size > room ? EINVAL : open_file(r, handle, at);
        if (status == READ_OK) status = read_fully(handle->fd, out, size, offset);
        for (uint8_t *record = out; status == READ_OK && *at < next;) {
            if (accept(record, r.sizes[*at], check, parser)) record += r.sizes[(*at)++];
            else status = READ_DAMAGED;
        }
        if (!parser && status == READ_OK) out += size, room -= size;
    }
    /* A file that has changed explains a record that seems damaged, so it takes precedence. */
    for (Handle *handle = handles; handle < handles + count; handle++) {
        int closed = handle->fd < 0 ? READ_OK : close_file(r, handle);
        if (closed != READ_OK) status = closed, *at = handle->range;
    }
    return status;
}
