/* Copies and checksums on the host. native.py builds this, and checksum.py says what a checksum is. */
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GLIBC__)
#include <immintrin.h>
#define X86
#define FOR_EACH_CPU __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define FOR_EACH_CPU
#endif
#define INLINE static inline __attribute__((always_inline))

enum {
    STEP = 4096,     /* a step's bytes stay in the nearest cache between copy and checksum */
    LINE = 64,       /* of the cache */
    AHEAD = 2048,    /* the CPU's own prefetching stops at the end of each page */
    LARGE = 2 << 20, /* a call that stores more than this would push its own first bytes out of a core's cache */
};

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

#ifdef X86
/* As the loop in `add`, for whole lines. Compilers spend a third of that loop's time on widening its words. */
__attribute__((target("avx2"))) static uint64_t add_lines(
    const char *bytes, int64_t size, uint32_t key, uint32_t mask, uint32_t lowest, uint32_t *carries) {
    typedef uint32_t Words __attribute__((vector_size(32)));
    Words keys = key + (Words){0, 1, 2, 3, 4, 5, 6, 7} * (2 * KEY), seen = {0}, x;
    __m256i sums = {0};
    for (int64_t at = 0; at < size; at += sizeof x, keys += 16 * KEY) {
        __builtin_prefetch(bytes + at + AHEAD);
        memcpy(&x, bytes + at, sizeof x);
        seen |= (x & mask) + lowest;
        x += keys;
        x = (x ^ x >> 16) * FACTOR;
        __m256i mixed = (__m256i)(x ^ x >> 15), by = (__m256i)keys;
        sums = _mm256_add_epi64(sums, _mm256_mul_epu32(mixed, by));
        mixed = _mm256_shuffle_epi32(mixed, 0xF5), by = _mm256_shuffle_epi32(by, 0xF5); /* the odd words */
        sums = _mm256_add_epi64(sums, _mm256_mul_epu32(mixed, by));
    }
    for (int i = 0; i < 8; i++) *carries |= seen[i];
    return (uint64_t)sums[0] + (uint64_t)sums[1] + (uint64_t)sums[2] + (uint64_t)sums[3];
}
#endif

INLINE void add(Part *part, const char *bytes, int64_t size, uint32_t word) {
    uint32_t mask = part->exponents, lowest = mask & ~(mask << 1), carries = 0, key = (2 * word + 1) * KEY, x;
    uint64_t sum = 0;
    int64_t done = 0;
#ifdef X86
    if (size >= LINE && __builtin_cpu_supports("avx2")) {
        uint32_t seen = 0;
        sum = add_lines(bytes, done = size - size % LINE, key, mask, lowest, &seen);
        carries = seen, key += (uint32_t)(done / 4) * (2 * KEY);
    }
#endif
    for (int64_t i = done / 4; i < size / 4; i++, key += 2 * KEY) {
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

/* An ordinary store first reads the line that it overwrites. One that goes past the cache doesn't. */
INLINE void store(char *target, const char *values, int64_t size, int past_cache) {
#ifdef X86
    if (past_cache && size >= 8 * LINE && (target + size <= values || values + size <= target)) {
        int64_t at = -(uintptr_t)target % LINE;
        memcpy(target, values, at);
        for (; at + LINE <= size; at += LINE) {
            __builtin_prefetch(values + at + AHEAD);
            for (int i = 0; i < LINE; i += 16)
                _mm_stream_si128((__m128i *)(target + at + i), _mm_loadu_si128((const __m128i *)(values + at + i)));
        }
        target += at, values += at, size -= at;
    }
#endif
    memmove(target, values, size);
}

FOR_EACH_CPU void run_parts(Part *parts, int64_t count) {
    char scratch[STEP];
    int64_t total = 0;
    for (Part *part = parts; part < parts + count; part++) total += part->rows * part->width;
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
                if (part->target) store(part->target + row * part->target_pitch + at, values, size, total > LARGE);
            }
        }
    }
#ifdef X86
    _mm_sfence(); /* or another process could be told of bytes that it can't see yet */
#endif
}
