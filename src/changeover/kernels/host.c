/* Copies and checksums on the host. native.py builds this, and checksum.py says what a checksum is. */
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GLIBC__)
#define FOR_EACH_CPU __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define FOR_EACH_CPU
#endif
#define INLINE static inline __attribute__((always_inline))

enum { STEP = 4096 }; /* a step's bytes stay in the nearest cache between copy and checksum */

typedef struct {
    const char *source;
    char *target;                       /* null if nothing is stored */
    int64_t source_pitch, target_pitch; /* bytes from row to row */
    int64_t rows, width;                /* the width is in the target's bytes */
    int64_t narrows;                    /* from float32 to bfloat16 */
    int64_t word;                       /* the number of its first word, or -1 for no checksum */
    int64_t exponents;
    uint64_t sum, suspect;
} Part;

INLINE uint64_t share(uint32_t x, uint32_t key) {
    x += key;
    x = (x ^ x >> 16) * FACTOR;
    return (uint64_t)(x ^ x >> 15) * key;
}

INLINE void narrow(char *target, const char *source, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        uint32_t x;
        memcpy(&x, source + 4 * i, 4);
        uint16_t y = (x & 0x7FFFFFFF) > 0x7F800000 ? 0x7FFF : (x + 0x7FFF + (x >> 16 & 1)) >> 16;
        memcpy(target + 2 * i, &y, 2);
    }
}

INLINE void add(Part *part, const char *bytes, int64_t size, uint32_t word) {
    uint32_t mask = part->exponents, lowest = mask & ~(mask << 1), carries = 0, key = (2 * word + 1) * KEY, x;
    uint64_t sum = 0;
    for (int64_t i = 0; i < size / 4; i++, key += 2 * KEY) {
        memcpy(&x, bytes + 4 * i, 4);
        carries |= (x & mask) + lowest;
        sum += share(x, key);
    }
    if (size % 4) {
        uint32_t last = 0;
        memcpy(&last, bytes + size / 4 * 4, size % 4);
        carries |= (last & mask) + lowest;
        sum += share(last, key);
    }
    part->sum += sum;
    part->suspect |= (carries & (mask + lowest)) != 0;
}

FOR_EACH_CPU void run_parts(Part *parts, int64_t count) {
    char scratch[STEP];
    for (Part *part = parts; part < parts + count; part++) {
        int64_t step = part->word < 0 && !part->narrows ? part->width : STEP;
        part->sum = part->suspect = 0;
        for (int64_t row = 0; row < part->rows; row++) {
            for (int64_t at = 0; at < part->width; at += step) {
                int64_t size = part->width - at < step ? part->width - at : step;
                const char *values = part->source + row * part->source_pitch + (at << part->narrows);
                if (part->narrows) {
                    narrow(scratch, values, size / 2);
                    values = scratch;
                }
                if (part->word >= 0) add(part, values, size, part->word + row * ((part->width + 3) / 4) + at / 4);
                if (part->target) memmove(part->target + row * part->target_pitch + at, values, size);
            }
        }
    }
}
