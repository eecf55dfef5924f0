/* Copies and checksums on the host. native.py builds this, and checksum.py says what a checksum is. */
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GLIBC__)
#define FOR_EACH_CPU __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define FOR_EACH_CPU
#endif
#define INLINE static inline __attribute__((always_inline))

enum { LANES = 32, STEP = 16384 }; /* a step's bytes stay in the nearest cache between copy and checksum */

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

INLINE uint32_t mixed(uint32_t x) {
    x = (x ^ x >> 16) * FIRST;
    x = (x ^ x >> 15) * SECOND;
    return x ^ x >> 16;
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
    uint32_t mask = part->exponents, lowest = mask & ~(mask << 1), carries = 0;
    uint64_t sums[2] = {0, 0};
    int64_t done = 0;
    if (size >= 4 * LANES) {
        /* Each lane sums modulo 2**32, and apart from that its top halves, which restore what overflowed. */
        uint32_t keys[LANES], low[LANES] = {0}, high[LANES] = {0}, seen[LANES] = {0};
        for (int i = 0; i < LANES; i++) keys[i] = (word + i) * KEY;
        for (; done + 4 * LANES <= size; done += 4 * LANES) {
            __builtin_prefetch(bytes + done + 2048);
            __builtin_prefetch(bytes + done + 2048 + 64);
            for (int i = 0; i < LANES; i++) {
                uint32_t x;
                memcpy(&x, bytes + done + 4 * i, 4);
                seen[i] |= (x & mask) + lowest;
                x = mixed(x + keys[i]);
                keys[i] += LANES * KEY;
                low[i] += x;
                high[i] += x >> 16;
            }
        }
        for (int i = 0; i < LANES; i++) {
            sums[i & 1] += ((uint64_t)high[i] << 16) + (uint32_t)(low[i] - (high[i] << 16));
            carries |= seen[i];
        }
    }
    for (; done < size; done += 4) {
        uint32_t x = 0;
        memcpy(&x, bytes + done, size - done < 4 ? size - done : 4);
        carries |= (x & mask) + lowest;
        sums[done / 4 & 1] += mixed(x + (word + (uint32_t)(done / 4)) * KEY);
    }
    part->sum += sums[word & 1] + (sums[~word & 1] << 32);
    part->suspect |= (carries & mask << 1 & ~mask) != 0;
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
