/* The types and small functions that the kernel's files share. The Python file of the same name as a C file, or else
 * abi.py, lays out each struct that Python passes in.
 *
 * The loops read and write many bytes at a time. So every text that they are given is followed by PADDING bytes,
 * which may be read and which mean nothing. */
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
/* The position of the lowest bit that is set. The argument must not be 0. */
#define lowest_bit __builtin_ctzll

typedef uint8_t u8;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int64_t i64;
typedef unsigned __int128 u128;

enum { PADDING = 64 };

/* What an exported function may return in place of a count. DECLINED leaves the work to the general path. */
enum { DECLINED = -1, NO_MEMORY = -2 };

/* Some bytes that belong to another buffer. */
typedef struct {
    const u8 *at;
    i64 size;
} Span;

/* Texts that lie end to end, as in Arrow's large strings. There is one more offset than there are texts. */
typedef struct {
    const u8 *data;
    const i64 *offsets;
    i64 count;
} Texts;

/* A text that stands for a missing value, from --na-values. */
typedef struct {
    Span text;
    i64 is_whole; /* a whole number, such as -9, also matches -9.0 */
} Sentinel;

/* How the records of a delimited file are written. */
typedef struct {
    i64 delimiter;
    i64 quoting; /* whether a cell may be in double quotes */
    i64 width;   /* the number of cells in a record */
    i64 decimal; /* the decimal mark */
    i64 padded;  /* whether blanks around a cell are left out of its content */
    i64 trim;    /* whether blanks inside its quotes are left out too */
    const Sentinel *sentinels;
    i64 sentinel_count;
} Dialect;

/* Bytes that grow at their end. */
typedef struct {
    u8 *data;
    i64 size;
    i64 capacity;
} Buffer;

typedef enum { NULLS, BOOLEANS, INTEGERS, FLOATS, STRINGS, LISTS, STRUCTS } Type;

/* A column that grows one value at a time. Its children follow it in one array, as in a pre-order walk. */
typedef struct {
    i64 type;
    i64 descendants;
    i64 cell;          /* where a delimited record has its value */
    Span key;          /* where a JSON object has its value */
    i64 integer_count; /* how many of its JSON numbers were written as integers */
    i64 absent_count;  /* how many JSON objects lacked its key */
    i64 count;
    i64 null_count;
    i64 capacity; /* of `is_null` and `values` */
    u8 *is_null;
    i64 *values; /* the bits of each number, or the offset at which each string or list ends */
    Buffer text;
} Column;

/* These two are in scan.c, which points them at the version for this processor. */

/* Writes the offset of each cell to `starts`, and then the offset that one more cell would have. Returns whether the
 * record has the dialect's width. `starts` must have room for PADDING more offsets. */
extern bool (*split_record)(Span record, const Dialect *dialect, u32 *starts);

/* Returns whether every cell is a number without an exponent: a float where the bitmap `is_float` says so, and a
 * natural number elsewhere. */
extern bool (*matches_number_layout)(Span record, const Dialect *dialect, const u8 *is_float);

/* These two are in parse.c. Each returns false if memory runs out. */

bool append_value(Column *column, bool is_valid, i64 value);

/* Appends a cell's content as a string, or as a null if it is empty. Doubled quotes become single if `is_quoted`. */
bool append_cell(Column *column, Span cell, bool is_quoted);

INLINE bool is_digit(u8 byte) { return (u8)(byte - '0') < 10; }

/* Returns the lower case of an ASCII letter. No other byte becomes a letter. */
INLINE u8 lower_case(u8 byte) { return byte | 0x20; }

INLINE bool bit_at(const u8 *bitmap, i64 index) { return (bitmap[index >> 3] >> (index & 7)) & 1; }

INLINE Span text_at(const Texts *texts, i64 index) {
    i64 start = texts->offsets[index];
    i64 stop = texts->offsets[index + 1];
    return (Span){texts->data + start, stop - start};
}

/* Copies a text and returns the end of the copy. It may copy up to 32 bytes too many, which makes it quicker than
 * memcpy on short texts. */
INLINE u8 *copy_padded(u8 *out, Span text) {
    memcpy(out, text.at, 16);
    if (text.size > 512) {
        memcpy(out, text.at, text.size);
    } else {
        for (i64 offset = 16; offset < text.size; offset += 32) memcpy(out + offset, text.at + offset, 32);
    }
    return out + text.size;
}

/* Sixteen bytes, which every x86-64 and arm64 processor can work on at once. */
typedef u8 Vector __attribute__((vector_size(16)));

INLINE Vector load_vector(const u8 *at) {
    Vector bytes;
    memcpy(&bytes, at, 16);
    return bytes;
}

/* Turns a comparison of vectors into 16 bits, with a bit set for each byte at which the comparison holds. */
#define BITS(comparison) pack_flags((Vector)(comparison))

#if defined(__x86_64__) && !defined(PORTABLE)
#include <immintrin.h>
INLINE u32 pack_flags(Vector flags) { return _mm_movemask_epi8((__m128i)flags); }
#elif defined(__aarch64__) && !defined(PORTABLE)
#include <arm_neon.h>
INLINE u32 pack_flags(Vector flags) {
    uint8x16_t bits = (uint8x16_t)(flags & (Vector){1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128});
    return vaddv_u8(vget_low_u8(bits)) | (u32)vaddv_u8(vget_high_u8(bits)) << 8;
}
#else
INLINE u32 pack_eight_flags(u64 flags) {
    /* The product has the lowest bits of the eight bytes side by side in its top byte. */
    return (u32)(((flags & 0x0101010101010101) * 0x0102040810204080) >> 56);
}

INLINE u32 pack_flags(Vector flags) {
    u64 halves[2];
    memcpy(halves, &flags, 16);
    return pack_eight_flags(halves[0]) | pack_eight_flags(halves[1]) << 8;
}
#endif

/* Returns a bit for each of the next 16 bytes that is not a digit. */
INLINE u64 find_non_digits(const u8 *at) { return BITS((Vector)(load_vector(at) - '0') > 9); }
