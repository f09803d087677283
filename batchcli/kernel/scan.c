/* Finds records and cells, 64 bytes at a time. A word has a bit for each of those bytes. */
#include "cells.h"

typedef u64 (*Equal)(const u8 *at, u8 byte);

INLINE u64 equal_by_16(const u8 *at, u8 byte) {
    u64 word = 0;
    for (int nth = 0; nth < 4; nth++) word |= (u64)BITS(load(at + 16 * nth) == byte) << 16 * nth;
    return word;
}

INLINE u64 first_bits(i64 count) { return count < 64 ? ((u64)1 << count) - 1 : ~(u64)0; }

/* The bytes from each opening quote up to its closing one. `is_open` carries over, as all ones or none. */
INLINE u64 inside_quotes(u64 quotes, u64 *is_open) {
    if (!quotes) return *is_open;
    for (int shift = 1; shift < 64; shift *= 2) quotes ^= quotes << shift;
    quotes ^= *is_open;
    *is_open = -(quotes >> 63);
    return quotes;
}

/* The bytes that follow those in `word`. */
INLINE u64 after(u64 word, u64 *carry) {
    u64 following = word << 1 | *carry;
    *carry = word >> 63;
    return following;
}

/* Counting quotes is right only if each opens a cell, closes one or is doubled, so anything else is declined. */
INLINE i64 find_with(Equal equal, Span text, const Dialect *dialect, i64 *ends, i64 *lines, i64 room) {
    u64 is_open = 0, edge_carry = 1, closing_carry = 0, return_carry = 0;
    i64 count = 0, line = 0;
    u8 tail[64] = {0};
    for (i64 offset = 0; offset < text.size; offset += 64) {
        const u8 *at = text.at + offset;
        if (text.size - offset < 64) at = memcpy(tail, at, text.size - offset);
        u64 feeds = equal(at, '\n'), returns = equal(at, '\r'), quotes = dialect->quoting ? equal(at, '"') : 0;
        u64 edges = feeds | returns | quotes | equal(at, dialect->delimiter);
        u64 inside = inside_quotes(quotes, &is_open);
        u64 irregular = (quotes & inside & ~after(edges, &edge_carry))
                      | (after(quotes & ~inside, &closing_carry) & ~edges)
                      | (after(returns, &return_carry) & ~feeds);
        if (irregular & first_bits(text.size - offset)) return DECLINED;
        for (; feeds; feeds &= feeds - 1) {
            if (count < room) ends[count] = offset + lowest_bit(feeds) + 1, lines[count] = ++line;
            count += ~inside >> lowest_bit(feeds) & 1;
        }
    }
    return count;
}

INLINE bool split_with(Equal equal, Span record, const Dialect *dialect, u32 *starts) {
    const i64 width = dialect->width;
    u64 is_open = 0;
    i64 count = 1;
    starts[0] = 0;
    for (i64 offset = 0; offset < record.size && count <= width; offset += 64) {
        u64 found = equal(record.at + offset, dialect->delimiter) & first_bits(record.size - offset);
        if (dialect->quoting) found &= ~inside_quotes(equal(record.at + offset, '"'), &is_open);
        u32 *next = starts + count;
        count += __builtin_popcountll(found);
        /* Eight at a time, needed or not, since a loop of varying length is mispredicted. */
        for (; found; next += 8) {
#pragma GCC unroll 8
            for (int nth = 0; nth < 8; nth++, found &= found - 1)
                next[nth] = (u32)offset + 1 + lowest_bit(found | (u64)1 << 63);
        }
    }
    starts[width] = (u32)record.size + 1;
    return count == width;
}

/* Both loops are compiled once for each set of instructions. */
#define COMPILE_FOR(name, equal, ...)                                                                     \
    __VA_ARGS__ static i64 find_##name(Span text, const Dialect *dialect, i64 *ends, i64 *lines, i64 room) { \
        return find_with(equal, text, dialect, ends, lines, room);                                        \
    }                                                                                                     \
    __VA_ARGS__ static bool split_##name(Span record, const Dialect *dialect, u32 *starts) {              \
        return split_with(equal, record, dialect, starts);                                                \
    }

COMPILE_FOR(baseline, equal_by_16, )
static i64 (*find)(Span, const Dialect *, i64 *, i64 *, i64) = find_baseline;
bool (*split_record)(Span, const Dialect *, u32 *) = split_baseline;

#if defined(__x86_64__) && !defined(PORTABLE)
#include <cpuid.h>
#define AVX2 __attribute__((target("avx2,bmi,bmi2,popcnt")))

AVX2 INLINE u64 equal_by_32(const u8 *at, u8 byte) {
    __m256i wanted = _mm256_set1_epi8((char)byte);
    u32 low = _mm256_movemask_epi8(_mm256_cmpeq_epi8(_mm256_loadu_si256((const void *)at), wanted));
    u32 high = _mm256_movemask_epi8(_mm256_cmpeq_epi8(_mm256_loadu_si256((const void *)(at + 32)), wanted));
    return (u64)high << 32 | low;
}

COMPILE_FOR(avx2, equal_by_32, AVX2)

static bool has_avx2(void) {
    const u32 basic = bit_OSXSAVE | bit_POPCNT, extended = bit_AVX2 | bit_BMI | bit_BMI2;
    u32 a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & basic) != basic) return false;
    /* The system must save the wide registers too. */
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    return (a & 6) == 6 && __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & extended) == extended;
}
#endif

/* Picks the widest instructions that this processor has, and names them. */
EXPORT const char *choose_instructions(void) {
#if defined(__x86_64__) && !defined(PORTABLE)
    if (!has_avx2()) return "SSE2";
    find = find_avx2, split_record = split_avx2;
    return "AVX2";
#elif defined(__aarch64__) && !defined(PORTABLE)
    return "NEON";
#else
    return "portable";
#endif
}

/* Counts the whole records. For as many as there is room, it gives the bytes and the lines up to each one's end.
 * This text needs no padding. */
EXPORT i64 find_records(const u8 *text, i64 size, const Dialect *dialect, i64 *ends, i64 *lines, i64 room) {
    return find((Span){text, size}, dialect, ends, lines, room);
}

EXPORT i64 is_utf8(const u8 *at, i64 size) {
    for (const u8 *end = at + size; at < end;) {
        if (end - at >= 32 && *at < 0x80) {
            u64 high = BITS(load(at) > 0x7F) | BITS(load(at + 16) > 0x7F) << 16;
            if (!high) { at += 32; continue; }
            at += lowest_bit(high);
        }
        u8 first = *at++;
        if (first < 0x80) continue;
        int more = 1 + (first >= 0xE0) + (first >= 0xF0);
        if (first < 0xC2 || first > 0xF4 || end - at < more) return false;
        /* The second byte rules out overlong forms, surrogates and what lies beyond U+10FFFF. */
        if (*at < (first == 0xE0 ? 0xA0 : first == 0xF0 ? 0x90 : 0x80)) return false;
        if (*at > (first == 0xED ? 0x9F : first == 0xF4 ? 0x8F : 0xBF)) return false;
        while (more--) if ((*at++ & 0xC0) != 0x80) return false;
    }
    return true;
}
