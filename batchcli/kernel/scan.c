/* Finds records and cells, 64 bytes at a time. A word has a bit for each of those bytes. */
#include "cells.h"

typedef struct {
    u64 (*within)(const u8 *at, u8 least, u8 most);
    u64 (*extract)(u64 word, u64 mask); /* the bits under the mask, side by side */
} Instructions;

INLINE u64 within_by_16(const u8 *at, u8 least, u8 most) {
    u64 word = 0;
#pragma GCC unroll 4
    for (int nth = 0; nth < 64; nth += 16)
        word |= (u64)(least == most ? BITS(load(at + nth) == least) : BITS((Vector)(load(at + nth) - least) <= (u8)(most - least))) << nth;
    return word;
}

INLINE u64 extract_by_bits(u64 word, u64 mask) {
    u64 bits = 0;
    for (int nth = 0; mask; mask &= mask - 1) bits |= (word >> lowest_bit(mask) & 1) << nth++;
    return bits;
}

#define equal(at, byte) set.within(at, byte, byte)

INLINE u64 first_bits(i64 count) { return count < 64 ? ((u64)1 << count) - 1 : ~(u64)0; }

/* The bytes from each opening quote up to its closing one. `is_open` carries over, as all ones or none. */
INLINE u64 inside_quotes(u64 quotes, u64 *is_open) {
    if (!quotes) return *is_open;
#pragma GCC unroll 6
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
INLINE i64 find_with(Instructions set, Span text, const Dialect *dialect, i64 *ends, i64 *lines, i64 room) {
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

INLINE bool split_with(Instructions set, Span record, const Dialect *dialect, u32 *starts) {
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

/* The bits at which a run of `length` ones starts. */
INLINE u64 runs_of(u64 bits, int length) {
    int covered = 1;
#pragma GCC unroll 4
    for (; 2 * covered <= length; covered *= 2) bits &= bits >> covered;
    return bits & bits >> (length - covered);
}

/* It checks all the whole cells among 64 bytes at once. Adding a bit to a cell's run of ones carries to its end. */
INLINE bool compare_with(Instructions set, Span record, const Dialect *dialect, const u8 *is_float) {
    const u8 delimiter = dialect->delimiter, decimal = dialect->decimal;
    i64 column = 0;
    for (i64 size, left = record.size; left >= 0; left -= size, record.at += size) {
        u64 ends = (equal(record.at, delimiter) & first_bits(left)) | (left < 64 ? (u64)1 << left : 0), expected;
        if (!ends) return false;
        size = 64 - __builtin_clzll(ends);
        u64 cells = ~ends & first_bits(size), starts = (ends << 1 | 1) & first_bits(size);
        u64 digits = set.within(record.at, '0', '9') & cells, points = equal(record.at, decimal) & cells;
        u64 signs = equal(record.at, '-') & starts & cells, firsts = starts + signs, past_point = points + cells;
        u64 zeros = equal(record.at, '0'), numerals = digits | points;
        u64 wrong = (cells & ~(numerals | signs)) | ((firsts | points << 1) & ~digits) | (firsts & zeros & digits >> 1)
                  | (past_point & points) | ((signs + cells) & ends & ~past_point);
        if (runs_of(numerals, 16)) {
            /* A whole part of 16 digits is of the form OTHER, and the rest is the rule of LONG_FLOAT. */
            wrong |= firsts & (runs_of(digits, 16) | (runs_of(digits, 9) & runs_of(numerals, 17)));
            wrong |= digits & ~zeros & (runs_of(digits, 18) | runs_of(numerals, 19));
        }
        i64 count = __builtin_popcountll(ends);
        if (wrong || column + count > dialect->width) return false;
        memcpy(&expected, is_float + column / 8, 8);
        if (set.extract(past_point, ends) != (expected >> column % 8 & first_bits(count))) return false;
        column += count;
    }
    return column == dialect->width;
}

/* The three loops are compiled once for each set of instructions. */
#define COMPILE_FOR(name, within, extract, target)                                                         \
    target static i64 find_##name(Span text, const Dialect *dialect, i64 *ends, i64 *lines, i64 room) {    \
        return find_with((Instructions){within, extract}, text, dialect, ends, lines, room);               \
    }                                                                                                      \
    target static bool split_##name(Span record, const Dialect *dialect, u32 *starts) {                    \
        return split_with((Instructions){within, extract}, record, dialect, starts);                       \
    }                                                                                                      \
    target static bool compare_##name(Span record, const Dialect *dialect, const u8 *is_float) {           \
        return compare_with((Instructions){within, extract}, record, dialect, is_float);                   \
    }

COMPILE_FOR(baseline, within_by_16, extract_by_bits, )
static i64 (*find)(Span, const Dialect *, i64 *, i64 *, i64) = find_baseline;
bool (*split_record)(Span, const Dialect *, u32 *) = split_baseline;
bool (*is_like_model)(Span, const Dialect *, const u8 *) = compare_baseline;

#if defined(__x86_64__) && !defined(PORTABLE)
#include <cpuid.h>
#define AVX2 __attribute__((target("avx2,bmi,bmi2,popcnt")))

AVX2 INLINE u64 within_by_32(const u8 *at, u8 least, u8 most) {
    typedef u8 Wide __attribute__((vector_size(32)));
    u64 word = 0;
#pragma GCC unroll 2
    for (int nth = 0; nth < 64; nth += 32) {
        Wide bytes = (Wide)_mm256_loadu_si256((const void *)(at + nth));
        Wide found = least == most ? (Wide)(bytes == least) : (Wide)((Wide)(bytes - least) <= (u8)(most - least));
        word |= (u64)(u32)_mm256_movemask_epi8((__m256i)found) << nth;
    }
    return word;
}

AVX2 INLINE u64 extract_at_once(u64 word, u64 mask) { return _pext_u64(word, mask); }

COMPILE_FOR(avx2, within_by_32, extract_at_once, AVX2)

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
    find = find_avx2, split_record = split_avx2, is_like_model = compare_avx2;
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
