/* Reading many small records with one system call.
 *
 * The shards are mapped, but this process never loads from a mapping: if a shard were cut short,
 * that would raise SIGBUS. Instead, one pwritev has the kernel copy the records from the mappings
 * into a memfd. A shard that was cut then only makes the write short. */
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64
#include "codec.h"

#ifdef __linux__
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

/* The stage is small enough to stay in the CPU's cache. Larger records gain nothing over pread. */
enum { STAGE_BYTES = 128 << 10, MAX_VECTORS = 1024, CLOSE_ON_EXEC = 1 };

void *map_file(const char *path, File *file) {
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return NULL;
    void *address = MAP_FAILED;
    struct stat now;
    if (check_file(file, fd, NULL) == READ_OK && fstat(fd, &now) == 0) {
        file->inode = now.st_ino;
        address = mmap(NULL, file->size, PROT_READ, MAP_SHARED, fd, 0);
    }
    close(fd);
    if (address == MAP_FAILED) return NULL;
    madvise(address, file->size, MADV_RANDOM); /* A record that is not cached is read alone. */
    return address;
}

void unmap_file(void *address, int64_t size) { munmap(address, size); }

void close_stage(Stage *stage) {
    if (!stage->data) return;
    munmap(stage->data, STAGE_BYTES);
    /* A forked child may have closed the descriptor, and opened something else under its number. */
    if (stage->pid == getpid()) close(stage->fd);
    stage->data = NULL;
}

bool open_stage(Stage *stage) {
    if (stage->data && stage->pid == getpid()) return true;
    close_stage(stage); /* A fork would share it with its parent. */
    int fd = syscall(SYS_memfd_create, "tfrecord-gather", CLOSE_ON_EXEC); /* Old libcs lack it. */
    if (fd < 0) return false;
    void *data = mmap(NULL, STAGE_BYTES, PROT_READ, MAP_SHARED, fd, 0);
    if (data == MAP_FAILED) return close(fd), false;
    *stage = (Stage){fd, getpid(), data};
    return true;
}

int64_t major_faults(void) {
    struct rusage usage;
    return getrusage(RUSAGE_THREAD, &usage) ? 0 : usage.ru_majflt;
}

int64_t gather_ranges(Ranges r, int64_t first, int64_t most, const Stage *stage, int64_t *size) {
    struct iovec vectors[MAX_VECTORS];
    int64_t count = 0;
    *size = 0;
    for (int64_t i = first; i < r.count && count < most && count < MAX_VECTORS; i++) {
        const File *file = &r.table[r.files[i]];
        int64_t address = mapping_of(file);
        if (!address || r.sizes[i] > MAX_GATHERED || r.sizes[i] > STAGE_BYTES - *size ||
            r.offsets[i] + r.sizes[i] > file->size)
            break;
        vectors[count++] = (struct iovec){(void *)(uintptr_t)(address + r.offsets[i]), r.sizes[i]};
        *size += r.sizes[i];
    }
    return count && pwritev(stage->fd, vectors, count, 0) != *size ? -1 : count;
}

#else

void *map_file(const char *path, File *file) { return NULL; }
void unmap_file(void *address, int64_t size) {}
void close_stage(Stage *stage) {}
bool open_stage(Stage *stage) { return false; }
int64_t major_faults(void) { return 0; }
int64_t gather_ranges(Ranges r, int64_t first, int64_t most, const Stage *stage, int64_t *size) {
    return -1;
}

#endif
