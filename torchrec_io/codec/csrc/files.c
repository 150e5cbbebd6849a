/* Reading records from local files. */
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64
#include <errno.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#include "codec.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

/* Neighbouring records are read together, in pieces that are still in the CPU's cache when they
 * are checked and parsed. */
enum { PIECE = 256 << 10, MAX_OPEN = 256 };

/* A read that takes this long, besides a nanosecond a byte, has waited for a device. */
enum { SLOW_NS = 20000 };

/* ---- The files that one call has open ---- */

/* `range` is one that lies in the file. */
typedef struct { int fd; bool is_own; int64_t range; } Handle;
typedef struct { int count; Handle slots[MAX_OPEN]; } Handles;

/* Several threads may be reading, and the rest of the program needs descriptors too. */
static void start_handles(Handles *handles, int64_t ranges) {
    struct rlimit limit;
    handles->count = 1;
    if (ranges > 1 && getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur >= 64)
        handles->count = limit.rlim_cur / 64 < MAX_OPEN ? limit.rlim_cur / 64 : MAX_OPEN;
    for (int i = 0; i < handles->count; i++) handles->slots[i].fd = -1;
}

/* Comparing a file as it is let go also catches a change made while it was read. */
static int close_file(Ranges r, Handle *handle) {
    const File *file = &r.table[r.files[handle->range]];
    struct stat now;
    int status = fstat(handle->fd, &now) < 0 ? errno : READ_OK;
    if (handle->is_own) close(handle->fd);
    handle->fd = -1;
    if (status != READ_OK) return status;
    if (!handle->is_own && !now.st_nlink) return READ_CHANGED; /* Deleted or replaced. */
    int64_t mtime_ns = (uint64_t)now.st_mtim.tv_sec * 1000000000 + now.st_mtim.tv_nsec;
    bool same = (file->size == -1 || file->size == now.st_size) &&
                (file->mtime_ns == -1 || file->mtime_ns == mtime_ns);
    return same ? READ_OK : READ_CHANGED;
}

/* Gives `*fd` the file of range `*at`. On failure, `*at` is a range in the file to blame. */
static int open_file(Ranges r, Handles *handles, int64_t *at, int *fd) {
    Handle *handle = &handles->slots[r.files[*at] % handles->count];
    if (handle->fd >= 0 && r.files[handle->range] != r.files[*at]) {
        int status = close_file(r, handle);
        if (status != READ_OK) return *at = handle->range, status;
    }
    if (handle->fd < 0) {
        const File *file = &r.table[r.files[*at]];
        int kept = __atomic_load_n(&file->fd, __ATOMIC_RELAXED); /* Python may be setting it. */
        *handle = (Handle){kept, kept < 0, *at};
        while (handle->fd < 0) {
            handle->fd = open(r.paths + file->path, O_RDONLY | O_CLOEXEC);
            if (handle->fd < 0 && errno != EINTR) return errno;
        }
    }
    *fd = handle->fd;
    return READ_OK;
}

/* A file that has changed explains a record that seems damaged, so it replaces `status`. */
static int close_files(Ranges r, Handles *handles, int status, int64_t *at) {
    for (Handle *handle = handles->slots; handle < handles->slots + handles->count; handle++) {
        int closed = handle->fd < 0 ? READ_OK : close_file(r, handle);
        if (closed != READ_OK) status = closed, *at = handle->range;
    }
    return status;
}

/* ---- Reading ---- */

static int read_fully(int fd, uint8_t *out, int64_t size, int64_t offset) {
    while (size > 0) {
        ssize_t got = pread(fd, out, size < 1 << 30 ? size : 1 << 30, offset);
        if (got < 0 && errno == EINTR) continue;
        if (got <= 0) return got < 0 ? errno : READ_CHANGED;
        out += got, offset += got, size -= got;
    }
    return READ_OK;
}

/* Returns the range after those, from `first` on, that lie end to end within `most` bytes. */
static int64_t end_of_piece(Ranges r, int64_t first, int64_t most, int64_t *size) {
    int64_t next = first + 1;
    for (*size = r.sizes[first]; next < r.count; *size += r.sizes[next++])
        if (r.files[next] != r.files[first] || r.offsets[next] - r.offsets[first] != *size ||
            r.sizes[next] > most - *size)
            break;
    return next;
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* Asks for the ranges from `at` on, so that the device works on many at once. Whatever is wrong
 * with a file, reading will meet in its turn. */
static void announce(Ranges r, int64_t at) {
#ifdef POSIX_FADV_WILLNEED
    Handles handles;
    start_handles(&handles, r.count);
    for (int fd; at < r.count && open_file(r, &handles, &at, &fd) == READ_OK;) {
        int64_t size, next = end_of_piece(r, at, PIECE, &size);
        if (size) posix_fadvise(fd, r.offsets[at], size, POSIX_FADV_WILLNEED); /* 0 means all. */
        at = next;
    }
    close_files(r, &handles, READ_OK, &at);
#endif
}

int read_ranges(Ranges r, int check, Parser *parser, uint8_t *out, int64_t room, int64_t *at) {
    Handles handles;
    start_handles(&handles, r.count);
    int status = READ_OK, fd;
    int64_t reads = 0, slow_reads = 0;
    bool has_announced = false;
    for (*at = 0; status == READ_OK && *at < r.count;) {
        int64_t size, next = end_of_piece(r, *at, room < PIECE ? room : PIECE, &size);
        status = size > room ? EINVAL : open_file(r, &handles, at, &fd);
        int64_t began = nanoseconds();
        if (status == READ_OK) status = read_fully(fd, out, size, r.offsets[*at]);
        bool was_slow = nanoseconds() - began - SLOW_NS > size;
        for (uint8_t *record = out; status == READ_OK && *at < next;) {
            if (accept_record(record, r.sizes[*at], check, parser)) record += r.sizes[(*at)++];
            else status = READ_DAMAGED;
        }
        if (status != READ_OK) break;
        if (!parser) out += size, room -= size;
        /* Announcing costs a call a record, and an interrupt also makes a read slow. */
        reads++, slow_reads += was_slow;
        if (!has_announced && slow_reads >= 2 + reads / 32) announce(r, *at), has_announced = true;
    }
    return close_files(r, &handles, status, at);
}

/* ---- Framing without reading ---- */

static bool read_if_cached(int fd, uint8_t *out, int64_t size, int64_t offset) {
#ifdef RWF_NOWAIT
    return preadv2(fd, &(struct iovec){out, size}, 1, offset, RWF_NOWAIT) == size;
#else
    return false;
#endif
}

int64_t scan_cached(const char *path, int64_t offset, int64_t file_size, int64_t max_bytes,
                    int64_t *ends, int64_t capacity) {
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return 0;
    int64_t count = 0, size = 0;
    while (count < capacity && size < max_bytes) {
        uint8_t header[HEADER];
        int64_t at = offset + size, left = file_size - at;
        if (left < HEADER + FOOTER || !read_if_cached(fd, header, HEADER, at)) break;
        int64_t length = payload_length(header, left - HEADER - FOOTER);
        /* Indexing a file leaves only its headers in the cache, so try the middle too. */
        if (length < 0 || !read_if_cached(fd, header, 1, at + HEADER + length / 2)) break;
        size += HEADER + length + FOOTER;
        ends[count++] = size;
    }
    close(fd);
    return count;
}
