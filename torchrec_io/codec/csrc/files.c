/* Reading records from local files. */
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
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

int check_file(const File *file, int fd, const char *path) {
    struct stat now;
    if ((path ? stat(path, &now) : fstat(fd, &now)) < 0) return errno;
    if (!path && fd == kept_fd_of(file) && !now.st_nlink) return READ_CHANGED; /* Deleted or replaced. */
    if (mapping_of(file) && (int64_t)now.st_ino != file->inode) return READ_CHANGED; /* Replaced. */
    int64_t mtime_ns = (uint64_t)now.st_mtim.tv_sec * 1000000000 + now.st_mtim.tv_nsec;
    bool same = (file->size == -1 || file->size == now.st_size) &&
                (file->mtime_ns == -1 || file->mtime_ns == mtime_ns);
    return same ? READ_OK : READ_CHANGED;
}

/* Comparing a file as it is let go also catches a change made while it was read. */
static int close_file(Ranges r, Handle *handle) {
    int status = check_file(&r.table[r.files[handle->range]], handle->fd, NULL);
    if (handle->is_own) close(handle->fd);
    handle->fd = -1;
    return status;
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
        int kept = kept_fd_of(file);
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

/* The same for the mapped files of the ranges before `stop`, which may never have been opened. */
static int check_mapped_files(Ranges r, int64_t stop, int status, int64_t *at) {
    int64_t checked[MAX_OPEN] = {0}; /* A file's number plus one, by that number modulo the size. */
    for (int64_t i = 0; i < stop; i++) {
        const File *file = &r.table[r.files[i]];
        if (!mapping_of(file) || checked[r.files[i] % MAX_OPEN] == r.files[i] + 1) continue;
        checked[r.files[i] % MAX_OPEN] = r.files[i] + 1;
        int fd = kept_fd_of(file), found = check_file(file, fd, fd < 0 ? r.paths + file->path : NULL);
        if (found != READ_OK) return *at = i, found;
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

/* Returns the range after those, from `first` on, that lie end to end within a piece. */
static int64_t end_of_piece(Ranges r, int64_t first, int64_t *size) {
    int64_t next = first + 1;
    for (*size = r.sizes[first]; next < r.count; *size += r.sizes[next++])
        if (r.files[next] != r.files[first] || r.offsets[next] - r.offsets[first] != *size ||
            r.sizes[next] > PIECE - *size)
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
        int64_t size, next = end_of_piece(r, at, &size);
        if (size) posix_fadvise(fd, r.offsets[at], size, POSIX_FADV_WILLNEED); /* 0 means all. */
        at = next;
    }
    close_files(r, &handles, READ_OK, &at);
#endif
}

/* With a parser, `out` is scratch space for one piece. Otherwise it has room for all the ranges. */
static int read_pieces(Ranges r, int check, Stage *stage, Parser *parser, uint8_t *out, int64_t *at) {
    Handles handles;
    start_handles(&handles, r.count);
    int status = READ_OK, fd;
    int64_t reads = 0, slow_reads = 0, faults = 0, gathered_until = 0;
    bool has_announced = false, may_gather = true;
    for (*at = 0; status == READ_OK && *at < r.count;) {
        int64_t size, next = end_of_piece(r, *at, &size), count = 0;
        const uint8_t *record = out;
        if (may_gather && next == *at + 1 && size <= MAX_GATHERED && mapping_of(&r.table[r.files[*at]])) {
            if (!gathered_until) may_gather = open_stage(stage), faults = major_faults();
            /* A gather waits for each uncached record in turn, so it starts small, and doubles. */
            if (may_gather) count = gather_ranges(r, *at, reads + 1, stage, &size);
            if (count <= 0) may_gather = false, end_of_piece(r, *at, &size); /* pread says why. */
        }
        if (count > 0) {
            int64_t before = faults;
            faults = major_faults();
            reads += count, slow_reads += faults - before;
            record = stage->data, gathered_until = next = *at + count;
            if (!parser) record = memcpy(out, stage->data, size);
        } else {
            status = open_file(r, &handles, at, &fd);
            int64_t began = nanoseconds();
            if (status == READ_OK) status = read_fully(fd, out, size, r.offsets[*at]);
            reads++, slow_reads += nanoseconds() - began - SLOW_NS > size;
        }
        while (status == READ_OK && *at < next) {
            if (accept_record(record, r.sizes[*at], check, parser)) record += r.sizes[(*at)++];
            else status = READ_DAMAGED;
        }
        if (status != READ_OK) break;
        if (!parser) out += size;
        /* Announcing costs a call a record, and an interrupt also makes a read slow. */
        if (!has_announced && slow_reads >= 2 + reads / 32)
            announce(r, *at), has_announced = true, may_gather = false;
    }
    return check_mapped_files(r, gathered_until, close_files(r, &handles, status, at), at);
}

int read_ranges(Ranges r, int check, Stage *stage, uint8_t *out, int64_t *at) {
    return read_pieces(r, check, stage, NULL, out, at);
}

bool parse_ranges(Ranges r, int check, Stage *stage, Parser *parser) {
    int64_t room = PIECE, at;
    for (int64_t i = 0; i < r.count; i++) room = r.sizes[i] > room ? r.sizes[i] : room;
    uint8_t *scratch = malloc(room);
    bool ok = scratch && read_pieces(r, check, stage, parser, scratch, &at) == READ_OK;
    free(scratch);
    return ok;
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
