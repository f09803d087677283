/* Finds the records and cells of delimited text, 64 bytes at a time. A mask has a bit for each of those bytes, with
 * the first byte in its lowest bit. */
#include "cells.h"

/* The two operations that differ between processors. They are constants wherever they are used, and so are inlined. */
typedef struct {
    /* Returns the mask of the 64 bytes that lie from `least` to `most`. */
    u64 (*mask_range)(const u8 *at, u8 least, u8 most);
    /* Returns the bits of `bits` that `wanted` selects, side by side. */
    u64 (*extract_bits)(u64 bits, u64 wanted);
} Instructions;

INLINE u64 mask_range_by_16(const u8 *at, u8 least, u8 most) {
    u64 mask = 0;
#pragma GCC unroll 4
    for (int offset = 0; offset < 64; offset += 16) {
        Vector bytes = load_vector(at + offset);
        u64 found = least == most ? BITS(bytes == least) : BITS((Vector)(bytes - least) <= (u8)(most - least));
        mask |= found << offset;
    }
    return mask;
}

INLINE u64 clear_lowest_bit(u64 mask) { return mask & (mask - 1); }

INLINE u64 extract_bits_singly(u64 bits, u64 wanted) {
    u64 extracted = 0;
    for (int count = 0; wanted; count++) {
        extracted |= ((bits >> lowest_bit(wanted)) & 1) << count;
        wanted = clear_lowest_bit(wanted);
    }
    return extracted;
}

INLINE u64 mask_byte(Instructions cpu, const u8 *at, u8 byte) { return cpu.mask_range(at, byte, byte); }

/* Returns the mask of the first `count` bytes, or of all 64. */
INLINE u64 mask_first(i64 count) { return count < 64 ? ((u64)1 << count) - 1 : ~(u64)0; }

/* Returns the mask of the bytes from each opening quote up to, but without, its closing quote. `is_open` carries the
 * state to the next 64 bytes: it has every bit set inside quotes, and none outside. */
INLINE u64 mask_quoted(u64 quotes, u64 *is_open) {
    if (!quotes) return *is_open;
    /* Each bit becomes the parity of the quotes up to it. */
    u64 quoted = quotes;
#pragma GCC unroll 6
    for (int shift = 1; shift < 64; shift *= 2) quoted ^= quoted << shift;
    quoted ^= *is_open;
    *is_open = -(quoted >> 63);
    return quoted;
}

/* Returns the mask of the bytes that directly follow those of `mask`. `carry` takes the last bit to the next 64. */
INLINE u64 mask_following(u64 mask, u64 *carry) {
    u64 following = (mask << 1) | *carry;
    *carry = mask >> 63;
    return following;
}

/* Does the work of `find_records`. Counting quotes is right only if each one opens a cell, closes a cell or is
 * doubled, so any other quote is declined, and so is a CR without its LF. */
INLINE i64 find_with(Instructions cpu, Span text, const Dialect *dialect, i64 *ends, i64 *lines, i64 room) {
    u64 is_open = 0;
    u64 edge_carry = 1; /* the text starts at the edge of a cell */
    u64 closing_carry = 0;
    u64 return_carry = 0;
    i64 record_count = 0;
    i64 line_count = 0;
    u8 padded_tail[64] = {0};
    for (i64 offset = 0; offset < text.size; offset += 64) {
        const u8 *at = text.at + offset;
        if (text.size - offset < 64) at = memcpy(padded_tail, at, text.size - offset);
        u64 feeds = mask_byte(cpu, at, '\n');
        u64 returns = mask_byte(cpu, at, '\r');
        u64 quotes = dialect->quoting ? mask_byte(cpu, at, '"') : 0;
        u64 edges = feeds | returns | quotes | mask_byte(cpu, at, dialect->delimiter);
        u64 quoted = mask_quoted(quotes, &is_open);

        u64 stray_openings = quotes & quoted & ~mask_following(edges, &edge_carry);
        u64 text_after_closings = mask_following(quotes & ~quoted, &closing_carry) & ~edges;
        u64 text_after_returns = mask_following(returns, &return_carry) & ~feeds;
        u64 irregular = stray_openings | text_after_closings | text_after_returns;
        if (irregular & mask_first(text.size - offset)) return DECLINED;

        /* Every LF is written as the end of the present record. One inside quotes is overwritten by the next. */
        for (; feeds; feeds = clear_lowest_bit(feeds)) {
            int feed = lowest_bit(feeds);
            if (record_count < room) {
                line_count++;
                ends[record_count] = offset + feed + 1;
                lines[record_count] = line_count;
            }
            record_count += (~quoted >> feed) & 1;
        }
    }
    return record_count;
}

/* Does the work of `split_record`. */
INLINE bool split_with(Instructions cpu, Span record, const Dialect *dialect, u32 *starts) {
    const i64 width = dialect->width;
    u64 is_open = 0;
    i64 cell_count = 1;
    starts[0] = 0;
    for (i64 offset = 0; offset < record.size && cell_count <= width; offset += 64) {
        const u8 *at = record.at + offset;
        u64 delimiters = mask_byte(cpu, at, dialect->delimiter) & mask_first(record.size - offset);
        if (dialect->quoting) delimiters &= ~mask_quoted(mask_byte(cpu, at, '"'), &is_open);
        u32 *next = starts + cell_count;
        cell_count += __builtin_popcountll(delimiters);
        /* Eight starts are written at a time, needed or not, since a loop of varying length is mispredicted. */
        for (; delimiters; next += 8) {
#pragma GCC unroll 8
            for (int index = 0; index < 8; index++) {
                next[index] = (u32)offset + 1 + lowest_bit(delimiters | (u64)1 << 63);
                delimiters = clear_lowest_bit(delimiters);
            }
        }
    }
    starts[width] = (u32)record.size + 1;
    return cell_count == width;
}

/* Returns the bits of `mask` at which `length` set bits in a row begin. */
INLINE u64 mask_run_starts(u64 mask, int length) {
    int covered = 1;
#pragma GCC unroll 4
    for (; 2 * covered <= length; covered *= 2) mask &= mask >> covered;
    return mask & (mask >> (length - covered));
}

/* Returns a mask that is not 0 if some number has so many digits that the survey would not count it as NATURAL or
 * FLOAT. That is a whole part of 16 digits, or what `is_long_float` in survey.c accepts. */
INLINE u64 mask_long_numbers(u64 first_digits, u64 digits, u64 zeros, u64 numerals) {
    u64 long_wholes = mask_run_starts(digits, 16);
    u64 large_and_precise = mask_run_starts(digits, 9) & mask_run_starts(numerals, 17);
    u64 very_precise = mask_run_starts(digits, 18) | mask_run_starts(numerals, 19);
    return (first_digits & (long_wholes | large_and_precise)) | (digits & ~zeros & very_precise);
}

/* Does the work of `matches_number_layout`, on all the whole cells among 64 bytes at once. A cell is a run of set
 * bits in `cells`, so adding a bit inside it carries to the delimiter at its end, which marks the cell as a whole. */
INLINE bool match_with(Instructions cpu, Span record, const Dialect *dialect, const u8 *is_float) {
    const u8 delimiter = dialect->delimiter;
    const u8 decimal = dialect->decimal;
    const u8 *at = record.at;
    i64 bytes_left = record.size;
    i64 column = 0;
    while (bytes_left >= 0) {
        u64 record_end = bytes_left < 64 ? (u64)1 << bytes_left : 0;
        u64 ends = (mask_byte(cpu, at, delimiter) & mask_first(bytes_left)) | record_end;
        if (!ends) return false;
        i64 size = 64 - __builtin_clzll(ends);
        u64 cells = ~ends & mask_first(size);
        u64 starts = ((ends << 1) | 1) & mask_first(size);

        u64 digits = cpu.mask_range(at, '0', '9') & cells;
        u64 zeros = mask_byte(cpu, at, '0');
        u64 points = mask_byte(cpu, at, decimal) & cells;
        u64 signs = mask_byte(cpu, at, '-') & starts & cells;
        u64 numerals = digits | points;
        u64 first_digits = starts + signs;
        u64 carried_points = points + cells;

        u64 other_bytes = cells & ~(numerals | signs);
        u64 missing_digits = (first_digits | (points << 1)) & ~digits;
        u64 leading_zeros = first_digits & zeros & (digits >> 1);
        u64 second_points = carried_points & points;
        u64 negative_wholes = (signs + cells) & ends & ~carried_points;
        u64 wrong = other_bytes | missing_digits | leading_zeros | second_points | negative_wholes;
        if (mask_run_starts(numerals, 16)) wrong |= mask_long_numbers(first_digits, digits, zeros, numerals);
        i64 cell_count = __builtin_popcountll(ends);
        if (wrong || column + cell_count > dialect->width) return false;

        u64 expected_floats;
        memcpy(&expected_floats, is_float + column / 8, 8);
        expected_floats = (expected_floats >> (column % 8)) & mask_first(cell_count);
        if (cpu.extract_bits(carried_points, ends) != expected_floats) return false;
        column += cell_count;
        at += size;
        bytes_left -= size;
    }
    return column == dialect->width;
}

/* Defines find_NAME, split_NAME and match_NAME: the three loops above, compiled for one set of instructions. */
#define COMPILE_FOR(name, mask_range, extract_bits, target)                                              \
    target static i64 find_##name(Span text, const Dialect *dialect, i64 *ends, i64 *lines, i64 room) {  \
        return find_with((Instructions){mask_range, extract_bits}, text, dialect, ends, lines, room);    \
    }                                                                                                    \
    target static bool split_##name(Span record, const Dialect *dialect, u32 *starts) {                  \
        return split_with((Instructions){mask_range, extract_bits}, record, dialect, starts);            \
    }                                                                                                    \
    target static bool match_##name(Span record, const Dialect *dialect, const u8 *is_float) {           \
        return match_with((Instructions){mask_range, extract_bits}, record, dialect, is_float);          \
    }

COMPILE_FOR(baseline, mask_range_by_16, extract_bits_singly, )

static i64 (*find_record_ends)(Span, const Dialect *, i64 *, i64 *, i64) = find_baseline;
bool (*split_record)(Span, const Dialect *, u32 *) = split_baseline;
bool (*matches_number_layout)(Span, const Dialect *, const u8 *) = match_baseline;

#if defined(__x86_64__) && !defined(PORTABLE)
#include <cpuid.h>
#define AVX2 __attribute__((target("avx2,bmi,bmi2,popcnt")))

AVX2 INLINE u64 mask_range_by_32(const u8 *at, u8 least, u8 most) {
    typedef u8 Wide __attribute__((vector_size(32)));
    u64 mask = 0;
#pragma GCC unroll 2
    for (int offset = 0; offset < 64; offset += 32) {
        Wide bytes = (Wide)_mm256_loadu_si256((const void *)(at + offset));
        Wide found = least == most ? (Wide)(bytes == least) : (Wide)((Wide)(bytes - least) <= (u8)(most - least));
        mask |= (u64)(u32)_mm256_movemask_epi8((__m256i)found) << offset;
    }
    return mask;
}

AVX2 INLINE u64 extract_bits_at_once(u64 bits, u64 wanted) { return _pext_u64(bits, wanted); }

COMPILE_FOR(avx2, mask_range_by_32, extract_bits_at_once, AVX2)

/* Whether the processor has AVX2 and the bit instructions that go with it, and the system supports them. */
static bool has_avx2(void) {
    const u32 basic_features = bit_OSXSAVE | bit_POPCNT;
    const u32 extended_features = bit_AVX2 | bit_BMI | bit_BMI2;
    const u32 wide_registers = 6; /* the bits by which the system says that it saves the SSE and AVX registers */
    u32 eax, ebx, ecx, edx;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || (ecx & basic_features) != basic_features) return false;
    __asm__ volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
    if ((eax & wide_registers) != wide_registers) return false;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (ebx & extended_features) == extended_features;
}
#endif

/* Switches to the widest instructions that this processor has, and returns their name. */
EXPORT const char *choose_instructions(void) {
#if defined(__x86_64__) && !defined(PORTABLE)
    if (!has_avx2()) return "SSE2";
    find_record_ends = find_avx2;
    split_record = split_avx2;
    matches_number_layout = match_avx2;
    return "AVX2";
#elif defined(__aarch64__) && !defined(PORTABLE)
    return "NEON";
#else
    return "portable";
#endif
}

/* Returns the number of whole records in a text, which needs no padding. For the first `room` records, it writes how
 * many bytes and how many lines lie before each record's end. */
EXPORT i64 find_records(const u8 *text, i64 size, const Dialect *dialect, i64 *ends, i64 *lines, i64 room) {
    return find_record_ends((Span){text, size}, dialect, ends, lines, room);
}

/* Whether the second byte of a character is allowed after its first. This rules out overlong forms, surrogates, and
 * whatever lies beyond U+10FFFF. */
INLINE bool is_valid_second_byte(u8 first, u8 second) {
    if (first == 0xE0) return second >= 0xA0;
    if (first == 0xED) return second <= 0x9F;
    if (first == 0xF0) return second >= 0x90;
    if (first == 0xF4) return second <= 0x8F;
    return true;
}

EXPORT i64 is_utf8(const u8 *at, i64 size) {
    const u8 *end = at + size;
    while (at < end) {
        /* ASCII is skipped 32 bytes at a time. */
        if (end - at >= 32 && *at < 0x80) {
            u64 non_ascii = BITS(load_vector(at) > 0x7F) | BITS(load_vector(at + 16) > 0x7F) << 16;
            if (!non_ascii) {
                at += 32;
                continue;
            }
            at += lowest_bit(non_ascii);
        }
        u8 first = *at++;
        if (first < 0x80) continue;
        int following = 1 + (first >= 0xE0) + (first >= 0xF0);
        if (first < 0xC2 || first > 0xF4 || end - at < following) return false;
        if (!is_valid_second_byte(first, *at)) return false;
        for (int index = 0; index < following; index++) {
            if ((at[index] & 0xC0) != 0x80) return false;
        }
        at += following;
    }
    return true;
}
