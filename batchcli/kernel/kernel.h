/* What the kernel's files share. Each struct and enum here has its twin in abi.py.
 *
 * The loops read and write many bytes at a time, so every text that they are given is followed by PADDING
 * bytes that may be read and that mean nothing. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || __SIZEOF_POINTER__ != 8
#error "the kernel needs a 64-bit little-endian processor"
#endif

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif
#define INLINE static inline __attribute__((always_inline))
#define RARELY(condition) __builtin_expect(!!(condition), 0)
#define lowest_bit __builtin_ctzll

typedef uint8_t u8;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int64_t i64;
typedef unsigned __int128 u128;

enum { PADDING = 64 };
enum { DECLINED = -1, NO_MEMORY = -2 }; /* what a call returns in place of a count */

typedef struct { const u8 *at; i64 size; } Span;
typedef struct { const u8 *data; const i64 *offsets; i64 count; } Texts;
typedef struct { Span text; i64 is_whole; } Sentinel; /* a whole one, -9, also stands for -9.0 */

typedef struct {
    i64 delimiter, quoting, width, decimal;
    i64 padded; /* blanks around a cell are no part of it */
    i64 trim;   /* nor are those inside its quotes */
    const Sentinel *sentinels;
    i64 sentinel_count;
} Dialect;

typedef struct { u8 *data; i64 size, capacity; } Buffer;

/* A column that grows a value at a time. Its children follow it in one array, as in a pre-order walk. */
typedef enum { NULLS, BOOLEANS, INTEGERS, FLOATS, STRINGS, LISTS, STRUCTS } Type;
typedef struct {
    i64 type, descendants;
    i64 cell; /* its source, in a delimited record */
    Span key; /* or in a JSON object */
    i64 wholes; /* how many of its JSON numbers were written as integers */
    i64 absent, count, nulls, room;
    u8 *is_null;
    i64 *values; /* each one's bits, or where its text or its items end */
    Buffer text;
} Column;

/* scan.c. Gives where each cell starts and, last, where one more would. `starts` has room for PADDING more. */
extern bool (*split_record)(Span record, const Dialect *dialect, u32 *starts);
/* Whether each cell is a number with no exponent: a float where `is_float` has a bit, and elsewhere a natural one. */
extern bool (*is_like_model)(Span record, const Dialect *dialect, const u8 *is_float);

/* parse.c */
bool append_value(Column *column, bool is_valid, i64 value);
bool append_cell(Column *column, Span cell, bool is_quoted);

INLINE bool is_digit(u8 byte) { return (u8)(byte - '0') < 10; }

INLINE bool bit_at(const u8 *bits, i64 nth) { return bits[nth >> 3] >> (nth & 7) & 1; }

INLINE Span text_at(const Texts *texts, i64 nth) {
    return (Span){texts->data + texts->offsets[nth], texts->offsets[nth + 1] - texts->offsets[nth]};
}

/* Quicker than memcpy on short text, since it copies too much. */
INLINE u8 *copy(u8 *out, Span text) {
    memcpy(out, text.at, 16);
    if (text.size > 512) memcpy(out, text.at, text.size);
    else for (i64 at = 16; at < text.size; at += 32) memcpy(out + at, text.at + at, 32);
    return out + text.size;
}

/* Sixteen bytes at a time, which every x86-64 and arm64 processor can do. */
typedef u8 Vector __attribute__((vector_size(16)));

INLINE Vector load(const u8 *at) {
    Vector bytes;
    memcpy(&bytes, at, 16);
    return bytes;
}

/* BITS has a bit for each byte for which a comparison of vectors holds. */
#define BITS(comparison) bits_of((Vector)(comparison))
#if defined(__x86_64__) && !defined(PORTABLE)
#include <immintrin.h>
INLINE u32 bits_of(Vector flags) { return _mm_movemask_epi8((__m128i)flags); }
#elif defined(__aarch64__) && !defined(PORTABLE)
#include <arm_neon.h>
INLINE u32 bits_of(Vector flags) {
    uint8x16_t bits = (uint8x16_t)(flags & (Vector){1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128});
    return vaddv_u8(vget_low_u8(bits)) | (u32)vaddv_u8(vget_high_u8(bits)) << 8;
}
#else
INLINE u32 bits_of(Vector flags) {
    /* The product has the eight bytes' flags side by side in its top byte. */
    const u64 ones = 0x0101010101010101, gather = 0x0102040810204080;
    u64 halves[2];
    memcpy(halves, &flags, 16);
    return (u32)((halves[0] & ones) * gather >> 56 | (halves[1] & ones) * gather >> 56 << 8);
}
#endif

INLINE u64 non_digits(const u8 *at) { return BITS((Vector)(load(at) - '0') > 9); }
